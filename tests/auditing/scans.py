"""Scans whose explanations are written by a test, so that it knows what a search must find."""

import pyarrow as pa

from nla_megatron.auditing.scan_folder import FORMAT_VERSION, UnfinishedScan


def save_scan(folder, documents, part_size=7):
    """A document is its id, its group, its words, and for each word its samples."""
    unfinished = UnfinishedScan(folder)
    unfinished.expect({})
    unfinished.start(parts := -(-len(documents) // part_size))
    for part in range(parts):
        about, rows = [], []
        for index in range(part * part_size, min((part + 1) * part_size, len(documents))):
            name, group, words, explanations = documents[index]
            known = {"doc_index": index, "doc_id": name, "corpus": "c", "arm": group}
            about.append(known | {"text": " ".join(words)})
            for at, (word, samples) in enumerate(zip(words, explanations, strict=True)):
                end = len(" ".join(words[: at + 1]))
                token = {"position": at, "token": word, "text_end": end, "role": None, "layer": 2}
                rows += [
                    known | token | {"sample": n, "explanation": e} for n, e in enumerate(samples)
                ]
        unfinished.save(part, pa.Table.from_pylist(about), pa.Table.from_pylist(rows))
    settings = {"samples": len(samples), "keep": ["arm"], "layer": 2, "at": "all"}
    summary = {"format_version": FORMAT_VERSION, "parts": parts, "rows": 1, "omissions": {}}
    models = {"subject": "subject", "verbalizer": "av"}
    unfinished.finish(summary | {"settings": settings, "models": models}, [])
    return folder
