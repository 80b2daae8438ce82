"""Video analysis: detection of cuts, letterbox borders and text, person tracking and pose estimation."""
