"""`LightningTask`: a LightningModule and its data module, run without Lightning's Trainer."""
