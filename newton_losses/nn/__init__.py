"""Covariance pooling, whitening and PCA denoising."""

from ._pca import PCADenoising
from ._pooling import CovariancePooling
from ._zca import ZCAWhitening

__all__ = ["CovariancePooling", "PCADenoising", "ZCAWhitening"]
