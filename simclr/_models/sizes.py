"""Refuses images that a transformer would cut short without a word."""

from simclr._errors import UserError


def check_patches(height: int, width: int, patch: int) -> None:
    if odd := [side for side in (height, width) if side % patch]:
        below = odd[0] // patch * patch
        nearest = f"{below} or {below + patch}" if below else patch
        raise UserError(
            f"patches of {patch} px do not divide a side of {odd[0]}; the nearest that works is "
            f"{nearest}"
        )
