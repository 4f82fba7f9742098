"""Turns a plan into the messages of every process. `affinec/compiler.py` calls the passes in order.

Here is one small transfer through all of them. tests/schedule/test_worked_example.py checks its numbers.

    tensor a : f32[20, 64]
    tensor b : f32[76, 64]
    layout train on mesh(r = 1) {
        a = a
        b = b
    }
    layout serve on mesh(r = 2) at 1 {
        a = a
        b = transpose(b, [1, 0])
    }
    reshard train -> serve

Each process is on a node of its own. Links carry 1 GB/s with a latency of 0.1 us. The budget is 4,096 bytes a peer.

For the whole transfer
----------------------

**Check and plan** (check/, plan/). Every buffer is filled exactly once. Each tensor is one *region*, as all of it is
held by source rank 0 and needed by target ranks 0 and 1. The regions have 1,280 and 4,864 elements.

**Place** (ir/schedule.py). The source's rank is process 0. The target's ranks are processes 1 and 2.

**Flows** (flows.py). The two regions have the same holders, receivers and dtype, so they are laid end to end as one
*flow* of 6,144 elements, or 24,576 bytes. More layers would make that flow longer, and would add no other.

**Merged relays** (merged_relays.py). There are none: this pass starts at millions of routes.

**Copies** (copies.py). Each receiver *requests* the flow, and senders.py picks a holder, which makes the request a
*hop*. Only process 0 holds it. Sending it directly, twice over one link out, takes 49.3 us. Or the flow is cut into two
*stripes*, and each receiver *relays* one to the other (rings.py). If it passes on the first part while it receives the
rest, that takes 33.2 us in 3 waves. So the hops are:

    elements        sender  receiver  hops before  reads
    0 to 3,072      0       1         0            the sender's source
    3,072 to 6,144  0       2         0            the sender's source
    0 to 3,072      1       2         1            what has arrived in the sender's target
    3,072 to 6,144  2       1         1            what has arrived in the sender's target

**Sums** (sums.py). There are none. Had the source been `partial`, each addend would have a hop to those who add it up.

**Waves** (waves.py). Each hop becomes a *route*, which moves one *slice* of 1,024 elements in each *wave*. A relay
starts 2 waves behind (the *lag*), so it never has to wait for the wave that is still in flight:

    wave              0        1        2        3        4
    0 to 1, 0 to 2    slice 0  slice 1  slice 2
    1 to 2, 2 to 1                      slice 0  slice 1  slice 2

**Rounds** (links.py). Each of the four *links* carries 4,096 bytes in a wave. Two messages may be in flight at once
(the *depth*), so a *message* has half the budget, 2,048 bytes, and a wave is 2 *rounds*. Process 0 sends in rounds 0 to
5, and the others in rounds 4 to 9. The `Schedule` is now complete: one flow, four routes and four links.

For one process
---------------

Each process expands only its own part (expand/process.py). This is process 1.

**Members** (expand/members.py). A *member* is the place in a buffer that stores a region. Elements 0 to 1,280 of the
flow are in buffer `a`, and the rest are in buffer `b`. More layers would make each a *series* of members, kept once.

**Line** (expand/line.py). It puts the members in the order of the wire, and finds the one that has an element.

**Segments** (expand/messages.py). Slices are cut into *segments*, each a part of one member or any number of whole
ones. Laid end to end, they are the *payload* that it receives. It sends the first four on, 2 waves later.

    from  wave  buffer  elements of the member  bytes of the payload
    0     0     a       0 to 1,024              0 to 4,096
    0     1     a       1,024 to 1,280          4,096 to 5,120
    0     1     b       0 to 768                5,120 to 8,192
    0     2     b       768 to 1,792            8,192 to 12,288
    2     2     b       1,792 to 2,816          12,288 to 16,384, and so on in waves 3 and 4

**Messages** (expand/messages.py). Each wave of the payload is cut every 2,048 bytes, into 6 messages from each peer.
All but one are a contiguous run of a buffer, so they go *direct*. That holds for `b` too: elements travel in the
target's order, and process 0 transposes as it packs. The third has the end of `a` and the start of `b`, so it is
*staged*.

**Steps** (expand/steps.py). A *step* is a round in which this process takes part. It has 10: it receives in all, and
sends in steps 4 to 9. Its *arena*, the staging memory, has two slots of 2,048 bytes for each of the two links with a
staged message: 8,192 bytes. From the steps and the buffers' addresses, the runtime makes the copies that pack and
unpack.
"""
