"""From an image to a model's input. It rounds as transformers' processors do, so that the two are equal."""

import numpy as np
from PIL import Image

from np_cli.data.descriptions import Color, ImagePreprocess, Layout, Resize


def preprocess_image(image: Image.Image, recipe: ImagePreprocess) -> np.ndarray:
    """An RGB image as float32, without a batch axis."""
    image = _resized(image, recipe)
    pixels = np.asarray(image.convert("L"))[..., None] if recipe.color is Color.GRAY else np.asarray(image)
    if recipe.color is Color.BGR:
        pixels = pixels[..., ::-1]
    scaled = (pixels.astype(np.float64) * recipe.scale).astype(np.float32)
    normal = (scaled - np.array(recipe.mean, np.float32)) / np.array(recipe.std, np.float32)
    return np.ascontiguousarray(normal.transpose(2, 0, 1) if recipe.layout is Layout.NCHW else normal)


def _resized(image: Image.Image, recipe: ImagePreprocess) -> Image.Image:
    if recipe.resize is Resize.NONE or recipe.size is None:
        return image
    height, width = (recipe.size, recipe.size) if isinstance(recipe.size, int) else recipe.size
    method = Image.Resampling[recipe.interpolation.name]
    if recipe.resize is Resize.STRETCH:
        return image.resize((width, height), method)
    if recipe.resize is Resize.LETTERBOX:
        ratio = min(width / image.width, height / image.height)
        inner = image.resize((max(1, round(image.width * ratio)), max(1, round(image.height * ratio))), method)
        canvas = Image.new("RGB", (width, height), (recipe.pad_value,) * 3)
        canvas.paste(inner, ((width - inner.width) // 2, (height - inner.height) // 2))
        return canvas
    if isinstance(recipe.resize_to, tuple):
        outer = image.resize(recipe.resize_to[::-1], method)
    else:
        cover_height, cover_width = (recipe.resize_to,) * 2 if recipe.resize_to else (height, width)
        outer_width = max(cover_width, cover_height * image.width // image.height)
        outer = image.resize((outer_width, max(cover_height, cover_width * image.height // image.width)), method)
    margins = outer.width - width, outer.height - height
    left, top = (round(margin / 2) if recipe.rounds_crop else margin // 2 for margin in margins)
    return outer.crop((left, top, left + width, top + height))
