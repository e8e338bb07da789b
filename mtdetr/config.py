"""Every setting, typed. The defaults here are the paper's; `presets.yaml` holds what each preset changes."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

Share = Annotated[float, Field(ge=0, le=1)]

NORM_GROUPS = 32
SPAN = r"(\d+(?:\.\d+)?)\s*((?:hour|hr|minute|min|second|sec)s?|[hms])"


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not re.fullmatch(rf"(\s*{SPAN})+\s*", value):
        raise ValueError(f"{value!r} is not a duration such as 90s, 30m or 1h30m")
    return sum(float(count) * {"h": 3600, "m": 60, "s": 1}[unit[0]] for count, unit in re.findall(SPAN, value))


def _switch(value: Any) -> Any:
    """YAML reads a bare on or off as a boolean."""
    return ("on" if value else "off") if isinstance(value, bool) else value


Duration = Annotated[PositiveFloat, BeforeValidator(_seconds)]
Paths = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value or ())]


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
    mixing: NonNegativeInt = 0
    """With a ViT backbone, how many 3x3 convolution blocks its features pass before the levels are made."""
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
    rivalry: bool = False
    """End with a layer that lowers the score of a query whose object a stronger query has found."""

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

    @property
    def most_pixels(self) -> int:
        return self.size * (self.max_size or self.size)


class Augmentation(Section):
    zoom: tuple[PositiveFloat, PositiveFloat] = (1, 1)
    """The range of magnifications. The picture is then cropped or padded at a random place."""
    translate: Share = 0
    """The largest shift, as a share of the side."""
    rotate: float = Field(0, ge=0, le=180)
    """The largest angle, in degrees."""
    shear: float = Field(0, ge=0, le=45)
    """The largest angle, in degrees."""
    warp_probability: Share = 0.3
    """The chance of each of translate, rotate and shear."""
    mosaic: Share = 0
    """The chance of showing four images of the batch at about half their size, in place of the geometry above."""
    jitter: Share = 0.8
    """The chance of changing brightness, contrast, saturation (each by up to 0.4) and hue (0.1)."""
    greyscale: Share = 0.2
    blur: Share = 0.5
    cutout: bool = True
    """Hide up to three rectangles."""


class ViewConfig(Section):
    flip: Share = 0.5
    """The chance of a left-right flip. Set 0 if left and right mean something in your classes."""
    smallest: float = Field(0.6, gt=0, le=1)
    """With `image.max_size`, training images are scaled by a factor between this and 1."""
    labelled: Augmentation = Augmentation()
    weak_zoom: tuple[PositiveFloat, PositiveFloat] = (1, 1)
    """The range of magnifications of the teacher's view of an unlabelled image."""
    strong: Augmentation = Augmentation(zoom=(0.75, 1.25), translate=0.1, rotate=30, shear=30)
    """The student's view, which is made from the teacher's."""
    hidden_features: float = Field(0, ge=0, lt=1)
    """The share of the backbone's channels that the student doesn't get for that view."""


class LossConfig(Section):
    classes: NonNegativeFloat = 2
    l1: NonNegativeFloat = 5
    giou: NonNegativeFloat = 2
    iou_aware: bool = False
    """Teach a matched query to score how well its box fits, not 1."""
    matches: PositiveInt = 1
    """With `model.rivalry`, how many queries each box teaches in the layers before it."""
    hints: NonNegativeInt = 0
    """With `model.token_queries`, how many denoising queries each training image gets."""
    unlabeled: NonNegativeFloat = 4
    """The weight of the unlabelled branch in Eq. 1."""
    doubt: NonNegativeFloat = 0
    """With `pseudo: supervised`, the class loss under a soft label of probability p counts |2p - 1| to this power."""
    pseudo: Literal["cross_entropy", "supervised"] = "cross_entropy"
    """Learn soft labels by Eq. 4, divided by the queries; or by the supervised loss, divided by the objects."""


class TeacherConfig(Section):
    keep_rate: Share | None = None
    """Eq. 8's starting value. If null it is 1 - `turnovers` / steps in the stage, and at least 0.9."""
    turnovers: PositiveFloat = 49
    """49 gives the paper's 0.9996 at the paper's length."""
    cosine: bool = True
    """Raise the keep rate to 1 along Eq. 8. If false it stays constant."""
    average_supervised: bool = False
    """Let the teacher be a moving average in the supervised stage too, not a copy."""
    temperature: PositiveFloat = 1
    """Below 1, sharpens the teacher's distribution."""
    pivot: float = Field(0.5, gt=0, lt=1)
    """The teacher's score that counts as even odds of an object."""
    class_means: Share = 0
    """How far the classes of soft labels follow the nearest class mean of the backbone's features, not the head."""
    nms: Share | None = None
    """Ablation: suppress the teacher's duplicates from this IoU."""
    threshold: Share | None = None
    """Ablation: use hard labels from this score up."""


class OptimizerConfig(Section):
    learning_rate: PositiveFloat = 2e-4
    muon_rate: NonNegativeFloat = 0
    """Above 0, the weight matrices after the backbone learn by Muon, at this multiple of the learning rate."""
    soap_rate: NonNegativeFloat = 0
    """The same for SOAP, which is the cheaper of the two in fp32. `muon_rate` goes before it."""
    backbone_rate: Share = 0.1
    """The backbone's share of the learning rate. 0 freezes it."""
    layer_decay: Share = 1
    """Each earlier block of the backbone learns at this share of the rate of the next."""
    offset_rate: Share = 0.1
    """The share for sampling offsets and reference points."""
    weight_decay: NonNegativeFloat = 1e-4
    clip: PositiveFloat = 0.1
    warmup_steps: NonNegativeInt = 0
    decay_from: Share = 0.8
    """How far into the last stage the learning rate starts to fall."""
    decay: Literal["drop", "linear"] = "drop"
    """Tenfold at once, or steadily to zero."""


class ScheduleConfig(Section):
    supervised_batch: PositiveInt = 32
    labelled_batch: PositiveInt = 48
    """Labelled images in a step of the second stage."""
    unlabeled_batch: PositiveInt = 48
    uses: PositiveInt = 1
    """With a frozen backbone, how many steps each batch serves. Its features are computed once."""
    supervised_share: Share = 0.25
    """The first stage's share of `steps` or `time`. Ablation: 0 starts the second stage from scratch."""
    least_epochs: NonNegativeFloat = 0
    """With no `init`, a first stage that `time` leaves fewer passes over the labelled images gets all of the time."""
    least_steps: NonNegativeInt = 0
    """The same if it would leave the second stage fewer steps than this."""
    supervised_epochs: PositiveFloat = 2000
    """With neither `steps` nor `time`: the most passes over the labelled images in the first stage."""
    unlabeled_epochs: PositiveFloat = 50
    """With neither: passes over the unlabelled images in the second stage."""
    evaluations: PositiveInt = 20
    """In each stage. With `time` there are fewer if they would take over a twentieth of it."""
    patience: PositiveInt | None = 3
    """The first stage ends after this many evaluations without a gain."""


class Config(Section):
    preset: Literal["default", "small", "paper"]
    data: Paths = ()
    """The label sources. An image that is in two has the boxes of the later."""
    val: str | None = None
    unlabeled: Paths = ()
    label_count: PositiveInt | None = None
    """Keep this many labelled images, chosen by `seed`, and treat the rest as unlabelled."""
    holdout: float = Field(0.15, ge=0, le=0.5)
    """With no validation data, the share of labelled images to set aside for it."""
    seed: int = Field(0, ge=0, lt=2**32)
    init: str | None = None
    """A model to start from. It brings its own `model` and `image` settings."""
    backbone_weights: str = "pretrained"
    """pretrained, random, or the path of a timm checkpoint."""
    steps: PositiveInt | None = None
    time: Duration | None = None
    supervised_only: bool = False
    device: str | None = None
    devices: PositiveInt | None = None
    """How many processes share each batch: one for each GPU."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    compile: Annotated[Literal["auto", "on", "off"], BeforeValidator(_switch)] = "auto"
    """Compile the training step. `auto` does so on a GPU, when the run is long enough to repay it."""
    model: ModelConfig = ModelConfig()
    image: ImageConfig = ImageConfig()
    views: ViewConfig = ViewConfig()
    loss: LossConfig = LossConfig()
    teacher: TeacherConfig = TeacherConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()

    @model_validator(mode="after")
    def _features_keep(self) -> Self:
        if self.schedule.uses > 1 and self.optimizer.backbone_rate:
            raise ValueError("schedule.uses must be 1 unless optimizer.backbone_rate is 0")
        return self
