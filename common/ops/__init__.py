"""Operations on boxes and feature maps. Boxes are float32 (x1, y1, x2, y2) pixels, with no +1."""
