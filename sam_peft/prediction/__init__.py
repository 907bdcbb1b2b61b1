"""A saved model at work: loading it, predicting folders of images, and ONNX."""
