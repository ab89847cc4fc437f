"""Reads and writes checkpoints by their documented format, with none of the product's code."""

import json
import struct

import numpy as np
import xxhash


def widen(data, dtype):
    if dtype == "U8":
        return np.frombuffer(data, "u1")
    if dtype == "BF16":
        return (np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4")
    return np.frombuffer(data, {"F32": "<f4", "F16": "<f2"}[dtype]).astype("<f4")


def read_safetensors(path):
    data = path.read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + length])
    header.pop("__metadata__", None)
    body = data[8 + length :]
    return {
        name: widen(body[slice(*entry["data_offsets"])], entry["dtype"]).reshape(entry["shape"])
        for name, entry in header.items()
    }


def write_safetensors(path, tensors, dtypes=None):
    """`dtypes` names those that are not F32."""
    header, end = {}, 0
    for name, array in tensors.items():
        offsets = [end, end := end + array.nbytes]
        header[name] = {
            "dtype": (dtypes or {}).get(name, "F32"),
            "shape": array.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header).encode()
    body = b"".join(array.tobytes() for array in tensors.values())
    path.write_bytes(struct.pack("<Q", len(text)) + text + body)


def read(folder, kind=""):
    """The whole tensors whose names start with `kind`, such as "weights/", without that start."""
    manifest = json.loads((folder / "manifest.json").read_text())
    files = {path.name: read_safetensors(path) for path in folder.glob("*.safetensors")}
    tensors = {}
    for name, entry in manifest["tensors"].items():
        whole = np.full(entry["shape"], np.nan, np.float32)
        for piece in entry["pieces"]:
            ranges = zip(piece["start"], piece["shape"], strict=True)
            box = whole[tuple(slice(start, start + size) for start, size in ranges)]
            box.flat[piece["first"] : piece["first"] + piece["count"]] = files[piece["file"]][name]
        if name.startswith(kind):
            tensors[name[len(kind) :]] = whole
    return tensors


def edit_manifest(folder, edit=lambda manifest: None):
    """Applies `edit`, and makes every checksum right again."""
    manifest = json.loads((folder / "manifest.json").read_text())
    for name in manifest["files"]:
        data = (folder / name).read_bytes()
        manifest["files"][name] = {"bytes": len(data), "xxh3": xxhash.xxh3_64_hexdigest(data)}
    edit(manifest)
    text = json.dumps(manifest).encode()
    (folder / "manifest.json").write_bytes(text)
    (folder / "manifest.xxh3").write_text(xxhash.xxh3_64_hexdigest(text))


def replace_weights(folder, weights):
    """In a checkpoint that one rank wrote."""
    path = folder / "rank-00000.safetensors"
    tensors = read_safetensors(path)
    replacements = {f"weights/{name}": array for name, array in weights.items()}
    assert set(replacements) == {name for name in tensors if name.startswith("weights/")}
    write_safetensors(path, tensors | replacements)
    edit_manifest(folder)


def relative_error(actual, expected):
    expected = np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
