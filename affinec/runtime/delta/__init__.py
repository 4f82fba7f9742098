"""Sends only what changed. It is a codec on messages: it stands in for a binding's pack and unpack.

    sender:    source -> chunk, in the form that travels -> compared with the snapshot -> delta -> slot
    receiver:  slot -> delta -> added to the target

| file          | job                                                                   |
| `layout.py`   | where each element that a process sends is in its snapshot            |
| `snapshot.py` | takes chunks into the snapshot, and keeps their changes until sent    |
| `encoding.py` | a delta as bytes                                                      |
| `messages.py` | a process's messages in one direction: their slots and their tensors  |
| `sender.py`   | fills slots with deltas, or with plain messages from the snapshot     |
| `receiver.py` | applies what arrives                                                  |
| `versions.py` | which run both ends hold, and which tensors must go in full           |
| `binding.py`  | steps whose messages pass through the snapshot                        |
| `codec.py`    | puts these together, for a run                                        |

A relay is a receiver and a sender like any other, so each link stands alone. `start(snapshot=True)` uses the sender's
half, with or without deltas.
"""
