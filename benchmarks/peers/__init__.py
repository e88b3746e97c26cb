"""raytrain beside other tools. `scripts` holds the programs that run the other side."""
