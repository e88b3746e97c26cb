"""A trained model: loading, saving, predicting and serving."""
