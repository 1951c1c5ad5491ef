"""Give one photograph the colours of another, by transport between all their pixels.

Each photograph is a cloud of 273,280 points in RGB space, and each pixel takes the mean colour that its mass goes to.
The photographs come with scikit-learn. They are from the Flickr pages of danielbuechele and vultilion, under CC BY 2.0.
"""

import time

import numpy as np
from _shared import options, save
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image

from densor.transport import Cloud, sinkhorn


def recoloured(image, palette):
    result = sinkhorn(Cloud(image.reshape(-1, 3)), Cloud(palette.reshape(-1, 3)), epsilon=2e-3, tol=1e-2)
    print(result)
    return np.asarray(result.plan.destinations()).reshape(image.shape)


def main(small):
    step = 12 if small else 1
    image, palette = (load_sample_image(f"{name}.jpg")[::step, ::step] / 255 for name in ("china", "flower"))
    start = time.perf_counter()
    result = recoloured(image, palette)
    print(f"Recoloured {image.size // 3:,} pixels in {time.perf_counter() - start:.1f} s.")
    figure = Figure(figsize=(13, 3.2), layout="constrained")
    panels = {"the photograph": image, "the colours to give it": palette, "the result": result.clip(0, 1)}
    for ax, (title, pixels) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        ax.imshow(pixels)
        ax.set(title=title, xticks=[], yticks=[])
    save(figure, "build/colour_transfer.png")
    return result, palette


if __name__ == "__main__":
    main(**options())
