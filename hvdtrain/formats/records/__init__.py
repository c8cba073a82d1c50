"""Files of records that follow one another: TFRecord files and WebDataset shards."""
