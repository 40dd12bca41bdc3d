"""A plain vision transformer (ViT) as a backbone, after ViTDet (Li, Mao, Girshick and He, 2022).

A ViT has one resolution throughout. `ViTBody` returns its tokens as a feature map of stride 16, and
`SimpleFeaturePyramid` makes the other strides from that map. N images of H x W pixels.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.structures import Features

TOKEN_STRIDE = 16
OUTPUT_BLOCK_COUNT = 4  # The feature map concatenates this many evenly spaced blocks.
PYRAMID_CHANNELS = 128
STEM_CHANNELS = (3, 24, 48, 96)  # These are at strides 1, 2, 4 and 8.


class ViTBody(nn.Module):
    """(N, 3, H, W) -> {16: (N, C, H / 16, W / 16)}, for a timm ViT with `dynamic_img_size`."""

    def __init__(self, vit: Any, max_window_size: int | None) -> None:
        super().__init__()
        self.vit, self.max_window_size = vit, max_window_size
        depth = len(vit.blocks)
        block_indices = {
            (depth * (i + 1) - 1) // OUTPUT_BLOCK_COUNT for i in range(OUTPUT_BLOCK_COUNT)
        }
        self.block_indices = sorted(block_indices)
        vit.prune_intermediate_layers(self.block_indices, prune_norm=True, prune_head=True)

    def forward(self, images: Tensor) -> Features:
        """Attention takes quadratic time, so a large image is divided into equal windows."""
        grid_size = [(length + TOKEN_STRIDE - 1) // TOKEN_STRIDE for length in images.shape[2:]]
        (rows, height), (columns, width) = map(self._divide_into_windows, grid_size)  # in tokens
        right = columns * width * TOKEN_STRIDE - images.shape[3]
        bottom = rows * height * TOKEN_STRIDE - images.shape[2]
        count, window_size = len(images), (height * TOKEN_STRIDE, width * TOKEN_STRIDE)
        windows = F.pad(images, [0, right, 0, bottom])
        windows = windows.reshape(count, 3, rows, window_size[0], columns, window_size[1])
        windows = windows.permute(0, 2, 4, 1, 3, 5).flatten(0, 2)  # (N*rows*columns, 3, h, w)
        tokens = self._encode_windows(windows, height, width)  # (N*rows*columns, height*width, C)
        channels = tokens.shape[2]
        tokens = tokens.reshape(count, rows, columns, height, width, channels).transpose(2, 3)
        tokens = tokens.reshape(count, rows * height, columns * width, channels)
        # Negative padding crops. Unlike a slice's, its size is certain when shapes are symbolic.
        margins = [0, 0, 0, grid_size[1] - columns * width, 0, grid_size[0] - rows * height]
        return {TOKEN_STRIDE: F.pad(tokens, margins).permute(0, 3, 1, 2)}

    def _divide_into_windows(self, token_count: int) -> tuple[int, int]:
        """The number of windows along one axis, and the number of tokens in each."""
        if self.max_window_size is None:
            return 1, token_count
        max_tokens = self.max_window_size // TOKEN_STRIDE
        window_count = (token_count + max_tokens - 1) // max_tokens
        return window_count, (token_count + window_count - 1) // window_count

    def _encode_windows(self, windows: Tensor, height: int, width: int) -> Tensor:
        patch_height, patch_width = self.vit.patch_embed.patch_size
        if (patch_height, patch_width) != (TOKEN_STRIDE, TOKEN_STRIDE):  # DINOv2's is 14.
            size = height * patch_height, width * patch_width
            # With three channels, torch chooses the kernel by the thread count, and results differ.
            planes = F.interpolate(windows.flatten(0, 1)[:, None], size, mode="bilinear")
            windows = planes.reshape(-1, 3, *size)
        outputs = self.vit.forward_intermediates(
            windows, indices=self.block_indices, output_fmt="NLC", intermediates_only=True
        )
        return torch.cat([F.layer_norm(x, [self.vit.embed_dim]) for x in outputs], dim=2)

    def freeze_blocks(self, block_count: int) -> None:
        """Freeze the patch and position embeddings, and the first `block_count` blocks."""
        self.vit.requires_grad_(False).blocks[block_count:].requires_grad_(True)

    def get_block_depths(self) -> dict[Tensor, int]:
        """For each parameter, the number of blocks that follow its own."""
        depths = dict.fromkeys(self.vit.parameters(), len(self.vit.blocks))
        for depth, block in enumerate(reversed(self.vit.blocks)):
            depths |= dict.fromkeys(block.parameters(), depth)
        return depths


class SimpleFeaturePyramid(nn.Module):
    """Resamples the tokens to each of `strides`.

    Deviation: the levels that are finer than a token also get the output of a small convolutional
    stem on the image, as in ViT-Adapter (Chen et al., 2023), which locates edges more precisely.
    """

    def __init__(self, in_channels: int, strides: Sequence[int]) -> None:
        super().__init__()
        self.strides = list(strides)
        self.channels = dict.fromkeys(strides, PYRAMID_CHANNELS)
        self.projections = nn.ModuleList(
            nn.Conv2d(in_channels, PYRAMID_CHANNELS * max(TOKEN_STRIDE // stride, 1) ** 2, 1)
            for stride in strides
        )
        fine_strides = [stride for stride in strides if stride < TOKEN_STRIDE]
        stem_channels = STEM_CHANNELS[: max(fine_strides, default=1).bit_length()]
        self.stem = nn.ModuleList(
            nn.Sequential(nn.Conv2d(i, o, 3, stride=2, padding=1), nn.GroupNorm(8, o), nn.ReLU())
            for i, o in pairwise(stem_channels)
        )
        self.stem_projections = nn.ModuleDict(
            {
                str(stride): nn.Conv2d(stem_channels[stride.bit_length() - 1], PYRAMID_CHANNELS, 1)
                for stride in fine_strides
            }
        )

    def forward(self, tokens: Tensor, images: Tensor) -> Features:
        features = {}
        for stride, projection in zip(self.strides, self.projections, strict=True):
            if stride < TOKEN_STRIDE:  # Each token predicts a square of cells.
                features[stride] = F.pixel_shuffle(projection(tokens), TOKEN_STRIDE // stride)
            else:
                pooled = F.avg_pool2d(tokens, stride // TOKEN_STRIDE, ceil_mode=True)
                features[stride] = projection(pooled)
        stem_output = images
        for index, layer in enumerate(self.stem):
            stem_output, stride = layer(stem_output), 2 ** (index + 1)
            if stride in features:
                details = self.stem_projections[str(stride)](stem_output)
                features[stride] = features[stride] + details
        return features
