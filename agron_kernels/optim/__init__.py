"""Optimizers whose step also unscales, clips, skips spikes, adds noise and updates moving averages."""

from .._core.exports import publish
from ._adam import Adam, AdamW
from ._lamb import LAMB
from ._lion import Lion
from ._muon import Muon
from ._muon_groups import muon_groups
from ._sgd import SGD

__all__ = ["LAMB", "SGD", "Adam", "AdamW", "Lion", "Muon", "muon_groups"]

publish(__name__)
