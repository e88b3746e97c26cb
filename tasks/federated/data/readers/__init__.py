"""A reader for each data format. `locate.FINDERS` lists them."""
