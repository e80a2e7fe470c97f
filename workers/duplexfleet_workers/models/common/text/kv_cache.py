"""The keys and values of a batch of sequences."""

from torch import Tensor

_POSITION_BLOCK = 256


class BatchKVCache:
    """The keys and values of all the sequences in a batch, in one tensor that is sized on demand.

    `store` is [layer, key or value, row, head, position, channel]. Every row is as long as the
    longest. Resizing makes a copy; if that runs out of memory, the cache stays as it was.
    """

    def __init__(self, layers: int, heads: int, channels: int, like: Tensor) -> None:
        self.store = like.new_zeros((layers, 2, 0, heads, 0, channels))

    @property
    def positions(self) -> int:
        return self.store.shape[4]

    def fit(self, rows: int, positions: int) -> None:
        """Grow to this size, or shrink to it if it is less than half of the present size."""
        layers, _, old_rows, heads, old_positions, channels = self.store.shape
        positions = -(-positions // _POSITION_BLOCK) * _POSITION_BLOCK
        is_enough = rows <= old_rows and positions <= old_positions
        if is_enough and old_rows * old_positions <= 2 * rows * positions:
            return
        resized = self.store.new_zeros((layers, 2, rows, heads, positions, channels))
        kept = ..., slice(min(rows, old_rows)), slice(None), slice(min(positions, old_positions))
        resized[*kept, :] = self.store[*kept, :]
        self.store = resized

    def take(self, row: int, positions: int) -> Tensor:
        """Return at least the first `positions` of a row that is about to be removed.

        If it is the only row, its storage is handed over whole instead of being copied.
        """
        if self.store.shape[2] > 1:
            return self.store[:, :, row, :, :positions].clone()
        whole, self.store = self.store[:, :, 0], self.store[:, :, :, :, :0].clone()
        return whole

    def adopt(self, row: Tensor) -> None:
        """Make what `take` returned the only row, without a copy."""
        self.store = row[:, :, None]

    def write(self, row: int, taken: Tensor, positions: int) -> None:
        """Copy the first `positions` of what `take` returned into `row`."""
        self.store[:, :, row, :, :positions] = taken[..., :positions, :]

    def swap(self, row: int, other: int) -> None:
        self.store[:, :, [row, other]] = self.store[:, :, [other, row]]

    def remove(self, row: int, last: int) -> None:
        """The last row takes the place of `row`."""
        if row != last:
            self.store[:, :, row] = self.store[:, :, last]
        # The attention mask hides ordinary old values from the row's next sequence. It does not
        # hide a NaN, which would spread to that sequence's output, so the row is cleared.
        self.store[:, :, last] = 0
