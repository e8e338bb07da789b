"""Every setting, typed. The defaults here are the paper's; `presets.yaml` holds what each preset changes."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

Share = Annotated[float, Field(ge=0, le=1)]

NORM_GROUPS = 32


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class ModelConfig(Section):
    backbone: str = "resnet50.tv_in1k"
    """A timm model name."""
    features: tuple[int, ...] = Field((2, 3, 4), min_length=1)
    """The backbone's stages, or a ViT's blocks, to read; counted from 0."""
    dilation: bool = False
    """Keep a convolutional backbone's last stage at stride 16."""
    width: PositiveInt = 256
    feedforward: PositiveInt = 1024
    heads: PositiveInt = 8
    levels: PositiveInt = 4
    points: PositiveInt = 4
    encoder_layers: NonNegativeInt = 6
    decoder_layers: PositiveInt = 6
    queries: PositiveInt = 300
    dropout: Share = 0.1
    refine_boxes: bool = False
    """Each decoder layer has its own heads and corrects the boxes of the layer before."""
    two_stage: bool = False
    """The best image tokens give the first boxes."""
    token_queries: bool = False
    """With `two_stage`, those tokens are also the queries, and are ranked by their best class."""

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.width % NORM_GROUPS or self.width % self.heads:
            raise ValueError(f"width must be a multiple of {NORM_GROUPS} and of heads")
        if self.two_stage and not self.refine_boxes:
            raise ValueError("two_stage needs refine_boxes")
        if self.token_queries and not self.two_stage:
            raise ValueError("token_queries needs two_stage")
        return self


class ImageConfig(Section):
    size: int = Field(800, ge=32, le=4096)
    """The side of the square that images are stretched to; with `max_size`, their shorter side."""
    max_size: int | None = Field(1333, ge=32, le=8192)
    """If set, images keep their shape and their longer side stays within this."""
    multiple: PositiveInt = 32
    """With `max_size`, sides are rounded to this, so that similar images share a batch with no padding."""
