"""The built-in annotation models. All output the same keypoints, body-part classes and coordinate axes."""
