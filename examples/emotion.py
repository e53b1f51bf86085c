"""The emotion that a text expresses."""

from enum import StrEnum

from pydantic import BaseModel, Field


class Emotion(StrEnum):
    JOY = "joy"
    SADNESS = "sadness"
    ANGER = "anger"
    FEAR = "fear"
    SURPRISE = "surprise"
    DISGUST = "disgust"
    NEUTRAL = "neutral"


class EmotionAnalysis(BaseModel):
    emotion: Emotion
    confidence: float = Field(ge=0, le=1)
    keywords: list[str] = Field(max_length=8, description="Words from the text that show the emotion")
