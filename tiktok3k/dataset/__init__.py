"""The dataset directory: its layout, its tables of videos and clips, and its records of removals and uses."""
