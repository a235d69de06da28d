"""Individual prediction of FEV1 in COPD from the equations of Zafari et al. (CMAJ 2016)."""

from simstudy.copd.prediction import predict_copd
from simstudy.copd.result import CopdPrediction
from simstudy.copd.trial import SampleSize, sample_size

__all__ = ["CopdPrediction", "SampleSize", "predict_copd", "sample_size"]
