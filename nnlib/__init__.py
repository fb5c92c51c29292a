"""Fast recurrent networks for JAX that are right on padded batches."""

from nnlib.decoding import *
from nnlib.interop import *
from nnlib.layers import *
from nnlib.ops import *
from nnlib.pointwise import *
from nnlib.training import *
