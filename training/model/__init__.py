"""Stable Video Diffusion (SVD) with the appearance and pose modules of the DANCER paper.

Those modules encode a photo of the person to animate and each frame's pose. In shape comments, `h` and `w`
are the latent height and width: 1/8 of the image's `height` and `width`.
"""
