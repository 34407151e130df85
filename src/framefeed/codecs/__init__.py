"""From encoded packets to pictures: streams, decoders and the headers of bitstreams."""
