"""The metrics of the DANCER paper, which follows the evaluation protocol of DisCo.

DisCo is Wang et al., "Disentangled Control for Realistic Human Dance Generation", 2024, with code at
https://github.com/Wangt-CN/DisCo. Its protocol generates each test video from its first frame, resizes the
center square of every frame to 256x256, and computes video metrics on every window of 16 frames.
"""
