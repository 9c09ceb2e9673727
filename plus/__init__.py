"""idpa+: iDPA with six additions that are ours, not the paper's. Each has a switch.

    --example-queries   a class vector is moved towards the patches that hold the labelled objects
    --collage           training views get pasted copies of the objects, and other colours
    --lora              the expert also has a LoRA in the top blocks
    --tiles             a task whose boxes are small is also trained and searched in close-ups
    --voting            patches vote on each box
    --outlines          a second frozen ViT, with finer patches, corrects each box and its score

`--lean`, also on, searches only those tiles in which the outline map is high. A task with very few
labelled images also gets coarser outlines, and no pass over the mirror image.

Two more are off by default. With `--size 384` they trade accuracy for time.

    --corner            a small image takes cropped positions (support/backbones/corner.py)
    --look-twice        outlines are coarser, and drawn again on crops around the best boxes

Experts stay isolated, and the router is unchanged.
"""

from plus.examples import Watching
from plus.method import EXTRA_VIEWS, LORA_LR, IDPAPlus, PlusExpert
from plus.tiling import OVERLAP, SMALL, guesses, tile_span, tiles
from plus.voting import VOTERS, vote

__all__ = ["EXTRA_VIEWS", "LORA_LR", "OVERLAP", "SMALL", "VOTERS", "IDPAPlus", "PlusExpert"]
__all__ += ["Watching", "guesses", "tile_span", "tiles", "vote"]
