"""Which keys each query of a forest of token trees can see."""

from typing import NamedTuple

from torch import Tensor

BLOCK = 128  # attention works on so many queries at a time
NO_WINDOW = 2**31 - 1


class ImageBlocks(NamedTuple):
    """For models in which the tokens of an image see each other both ways. A sliding window still applies."""

    last: Tensor  # [n] the last token of each token's image, or for text the token itself
    in_full_layers: bool  # or only in those with a sliding window


class Sight(NamedTuple):
    """The keys are tokens in depth-first order, and the queries are some of them."""

    query_places: Tensor  # among the keys
    last_keys: Tensor  # the last that each query sees
    query_depths: Tensor
    key_ends: Tensor  # where each key's subtree ends
    key_depths: Tensor
    window: Tensor  # one number

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        is_ancestor = (key <= self.last_keys[query]) & (self.query_places[query] < self.key_ends[key])
        return is_ancestor & (self.query_depths[query] - self.key_depths[key] < self.window)

    def between(self, queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Whether some query of a block may see some key of another, and whether all see all.

        Both arguments are [blocks, tokens], and both results [query blocks, key blocks]. Only the blocks' extremes
        are compared, so nothing of the size tokens x tokens is made.
        """
        first_place, last_place = self.query_places[queries].aminmax(dim=1, keepdim=True)
        least_seen, most_seen = self.last_keys[queries].aminmax(dim=1, keepdim=True)
        shallowest_query, deepest_query = self.query_depths[queries].aminmax(dim=1, keepdim=True)
        first_end, last_end = self.key_ends[keys].aminmax(dim=1)
        shallowest_key, deepest_key = self.key_depths[keys].aminmax(dim=1)
        some = (keys[:, 0] <= most_seen) & (first_place < last_end) & (shallowest_query - deepest_key < self.window)
        every = (keys[:, -1] <= least_seen) & (last_place < first_end) & (deepest_query - shallowest_key < self.window)
        return some, every
