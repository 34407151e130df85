# `make docs` builds the manual. The pages load nothing from the network, and open straight from the disk.
site_name: framefeed
site_dir: build/docs
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false  # The theme would load it from another host.
  navigation_depth: 3
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: true
            members_order: source
            filters: ["!^_", "!^(batch_driver|complete|derived)$"]  # The latter are for framefeed's own use.
            merge_init_into_class: true
            docstring_section_style: list
            # `Dataset` documents the options of all its constructors. tests/test_docs.py compares the names.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
nav:
  - index.md
  - Train:
      - datasets.md
      - loader.md
      - samples.md
      - augment.md
      - mixtures.md
      - distributed.md
      - trainers.md
      - tuning.md
      - checking.md
      - train.md
      - robot.md
      - gpu.md
      - cli.md
  - Your data:
      - lerobot.md
      - from_episodes.md
      - rlds.md
      - hdf5.md
      - zarr.md
      - recordings.md
      - videos.md
      - tables.md
      - remote.md
  - Reference:
      - reference/api.md
      - reference/limits.md
      - reference/datasets.md
      - reference/loader.md
      - reference/augment.md
      - reference/mixtures.md
      - reference/distributed.md
      - reference/trainers.md
      - reference/tuning.md
      - reference/scale.md
      - reference/checking.md
      - reference/robot.md
      - reference/gpu.md
      - reference/cli.md
      - reference/lerobot.md
      - reference/recordings.md
      - reference/videos.md
      - reference/tables.md
      - reference/remote.md
  - Project:
      - benchmarks.md
      - architecture.md
