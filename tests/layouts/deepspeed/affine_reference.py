"""Random affine maps, and what they mean, worked out element by element."""

import copy
import itertools
import math

import numpy as np

from affinec import InvalidMapError


def addresses(piece, side):
    offset, strides = piece[side]
    indices = itertools.product(*map(range, piece["shape"]))
    return [offset + sum(i * stride for i, stride in zip(index, strides, strict=True)) for index in indices]


def pieces_of(stored):
    return [piece for shard in stored["ranks"].values() for piece in shard["pieces"]]


def held(stored):
    """The elements of the tensor that each rank holds."""
    shards = stored["ranks"].items()
    return {int(rank): {a for piece in shard["pieces"] for a in addresses(piece, "source")} for rank, shard in shards}


def declare_locations(stored):
    holdings = held(stored)
    for piece in pieces_of(stored):
        piece["locations"] = [rank for rank, has in holdings.items() if has.issuperset(addresses(piece, "source"))]
    return stored


def check(stored):
    truth = declare_locations(copy.deepcopy(stored))
    for piece, true in zip(pieces_of(stored), pieces_of(truth), strict=True):
        elements = addresses(piece, "source")
        mine = set(addresses(piece, "source"))
        twins = {
            rank
            for rank, shard in stored["ranks"].items()
            if any(set(addresses(other, "source")) == mine for other in shard["pieces"])
        }
        if elements and not twins <= set(piece["locations"]) <= set(true["locations"]):
            raise InvalidMapError("locations")
        if not all(0 <= element < math.prod(stored["logical_shape"]) for element in elements):
            raise InvalidMapError("bounds")
    for shard in stored["ranks"].values():
        filled = sorted(place for piece in shard["pieces"] for place in addresses(piece, "dest"))
        if filled != list(range(math.prod(shard["shard_shape"]))):
            raise InvalidMapError("fill")


def check_transfer(source, target):
    check(source)
    check(target)
    if set().union(*held(source).values()) != set().union(*held(target).values()):
        raise InvalidMapError("coverage")


def shards(stored, whole):
    """What each rank holds of the whole tensor."""
    result = {}
    for rank, shard in stored["ranks"].items():
        values = np.empty(math.prod(shard["shard_shape"]), whole.dtype)
        for piece in shard["pieces"]:
            values[addresses(piece, "dest")] = whole.reshape(-1)[addresses(piece, "source")] * piece.get("scale", 1)
        result[int(rank)] = values.reshape(shard["shard_shape"])
    return result


def _partition(rng, view, depth):
    """Cuts an array of element numbers into views: at a point, or by steps."""
    if not depth or not view.ndim or rng.random() < 0.15:
        return [view]
    view = view.transpose(rng.permutation(view.ndim))
    if rng.random() < 0.3:
        step = rng.integers(2, 5)
        parts = [view[start::step] for start in range(step)]
    else:
        parts = np.split(view, [rng.integers(len(view) + 1)])
    return [piece for part in parts for piece in _partition(rng, part, depth - 1)]


def _shard(rng, views, scaled):
    pieces, size = [], 0
    for view in views:
        strides, reach = [0] * view.ndim, 1
        for axis in rng.permutation(view.ndim):
            strides[axis], reach = reach, reach * view.shape[axis]
        source = [int(view.flat[0]) if view.size else 0, [stride // view.itemsize for stride in view.strides]]
        pieces.append({"shape": list(view.shape), "source": source, "dest": [size, strides]})
        if scaled and rng.random() < 0.5:
            pieces[-1]["scale"] = float(rng.choice([0.5, 4, -1]))
        size += view.size
    return {"shard_shape": [size // 2, 2] if size % 2 == 0 else [size], "pieces": pieces}


def random_map(rng, shape):
    """A valid map of the whole tensor, with replicas that are equal or cut at other places, and ranks left out."""
    numbers = np.arange(math.prod(shape)).reshape(shape)
    scaled, all_shards = rng.random() < 0.25, []
    for _ in range(rng.choice([1, 1, 2, 3])):
        views = _partition(rng, numbers.reshape(-1) if rng.random() < 0.25 else numbers, rng.integers(4))
        owners = rng.integers(3, size=len(views))
        for owner in range(owners.max() + 1):
            shard = _shard(rng, list(itertools.compress(views, owners == owner)), scaled)
            all_shards += [copy.deepcopy(shard) for _ in range(rng.choice([1, 1, 1, 2]))]
    ranks = rng.permutation(len(all_shards) + 1).tolist()
    return declare_locations({"logical_shape": list(shape), "ranks": dict(zip(ranks, all_shards, strict=False))})


def damage(rng, stored):
    """Makes one small change, in place. The map may happen to stay valid."""
    rank = rng.choice([rank for rank, shard in stored["ranks"].items() if shard["pieces"]])
    shard = stored["ranks"][rank]
    piece = shard["pieces"][rng.integers(len(shard["pieces"]))]
    side, nudge = piece[rng.choice(["source", "dest"])], int(rng.choice([-1, 1, 2]))
    match rng.integers(8):
        case 0:
            side[0] += nudge
        case 1 | 2 as kind if piece["shape"]:
            values, axis = side[1] if kind == 1 else piece["shape"], rng.integers(len(piece["shape"]))
            values[axis] = max(0, values[axis] + nudge)
        case 3:
            shard["pieces"].remove(piece)
        case 4:
            shard["pieces"].append(copy.deepcopy(piece))
        case 5:
            del stored["ranks"][rank]
        case _:
            piece["locations"] = sorted(set(piece["locations"]) ^ {int(rng.choice([*stored["ranks"], 99]))})
            return
    if rng.random() < 0.7:
        declare_locations(stored)
