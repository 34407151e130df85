"""HDF5 files, as ALOHA, robomimic, LIBERO and many simulators write them."""
