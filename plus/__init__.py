"""idpa+: iDPA with eight additions that are ours, not the paper's. Each has a switch.

    --corner            a small image takes cropped positions (support/backbones/corner.py)
    --example-queries   a class vector is moved towards the patches that hold the labelled objects
    --collage           training views get pasted copies of the objects, and other colours
    --lora              the expert also has a LoRA in the top blocks
    --tiles             a task whose boxes are small is also trained and searched in close-ups
    --voting            patches vote on each box, in the image and in its mirror image
    --outlines          a second frozen ViT, with finer patches, corrects each box and its score
    --look-twice        it does so again on enlarged crops around the best boxes

Experts stay isolated, and the router is unchanged.
"""

from plus.examples import Watching
from plus.method import EXTRA_VIEWS, LORA_LR, IDPAPlus, PlusExpert
from plus.tiling import OVERLAP, SMALL, guesses, tile_span, tiles
from plus.voting import VOTERS, vote

__all__ = ["EXTRA_VIEWS", "LORA_LR", "OVERLAP", "SMALL", "VOTERS", "IDPAPlus", "PlusExpert"]
__all__ += ["Watching", "guesses", "tile_span", "tiles", "vote"]
