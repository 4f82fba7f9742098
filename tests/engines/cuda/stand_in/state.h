// The memory and the streams of the stand-in driver. It is stricter than a GPU:
//
// - Queued work runs only when the host waits for it, and then only what it depends on.
// - The host cannot touch device memory.
// - Memory that is shared with another process may not be freed while that one has it mapped. No race between processes
//   is seen as such, but since work runs so late, a missing wait gives wrong bytes.
// - Every access is checked for alignment, bounds and device.
// - Two accesses to one byte, one of them a write, must be ordered by a stream, an event or a host wait, in whichever
//   order they happen to run.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace stand_in {

struct Fault {
    std::string what;
};

// For each stream, how many of its operations are known to have finished.
struct Clock {
    std::map<int, size_t> finished;

    size_t of(int stream) const {
        auto found = finished.find(stream);
        return found == finished.end() ? 0 : found->second;
    }
    void join(const Clock &other) {
        for (auto [stream, count] : other.finished) finished[stream] = std::max(of(stream), count);
    }
};

struct Operation {
    std::string name;
    int stream, device;
    size_t number;  // within its stream, from 1
    Clock after;
    std::function<void()> body;
    bool on_host;  // it runs without the driver's lock, and may block
};

struct Stream {
    int id, device;
    std::deque<uint32_t> queue;
    size_t finished = 0;
    bool running = false;
    Clock clock;  // what is done when all that is queued is done
};

inline std::mutex lock;
inline std::condition_variable_any progress;
inline std::deque<Stream> streams;
inline std::deque<Operation> operations(1);  // number 0 stands for none
inline Clock host_clock;
inline std::string fault;  // the first one; like a GPU's, it fails every later call
inline thread_local uint32_t running = 0;

// Memory

struct History {
    uint32_t writer, readers[2];  // the last readers on two different streams
};

inline void *reserve(size_t size, int protection) {
    void *start = mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) throw Fault{"cannot reserve " + std::to_string(size) + " bytes"};
    return start;
}

constexpr int PINNED = -1;
constexpr size_t PAGE = 1 << 16;

struct Allocation {
    size_t size;
    int device;
    char *bytes;
    History *history;
    uint64_t address;
    int file = -1;                          // where the bytes are, once they are exported
    std::atomic<int> *importers = nullptr;  // how many other processes have them mapped
    bool imported = false;

    Allocation(size_t size, int device)
        : size(size), device(device), bytes((char *)reserve(size, PROT_READ | PROT_WRITE)),
          history((History *)reserve(size * sizeof(History), PROT_READ | PROT_WRITE)),
          address(uint64_t(device == PINNED ? bytes : reserve(size, PROT_NONE))) {
        std::fill_n(bytes, std::min<size_t>(size, 1 << 20), 0xA5);
    }
    // Puts the bytes in a file, whose first page counts the importers.
    void share(int descriptor) {
        importers = (std::atomic<int> *)mmap(nullptr, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
        mmap(bytes, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, descriptor, PAGE);
        file = descriptor;
    }
    ~Allocation() {
        if (importers) *importers -= imported, munmap(importers, PAGE), close(file);
        // The addresses stay reserved, so that a use after free never meets another allocation.
        if (device == PINNED) mmap(bytes, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
        else munmap(bytes, size);
        munmap(history, size * sizeof(History));
    }
};

inline std::map<uint64_t, std::unique_ptr<Allocation>> allocations;

inline Allocation *allocation_at(uint64_t address) {
    auto next = allocations.upper_bound(address);
    if (next == allocations.begin()) return nullptr;
    Allocation *found = std::prev(next)->second.get();
    return address - found->address < found->size ? found : nullptr;
}

inline void require_order(uint32_t earlier) {
    if (!earlier || earlier == running) return;
    const Operation &first = operations[earlier], &second = operations[running];
    if (second.after.of(first.stream) < first.number)
        throw Fault{"race: nothing orders " + second.name + " on stream " + std::to_string(second.stream) + " after " +
                    first.name + " on stream " + std::to_string(first.stream)};
}

// Checks an access of the running operation, and returns where the bytes really are.
inline char *touch(uint64_t address, size_t size, size_t alignment, bool writes) {
    auto fail = [&](const char *why) {
        return Fault{std::string(why) + ": " + operations[running].name + (writes ? " writes " : " reads ") +
                     std::to_string(size) + " bytes at " + std::to_string(address)};
    };
    if (address & (alignment - 1)) throw fail("misaligned");
    Allocation *memory = allocation_at(address);
    if (!memory || address - memory->address + size > memory->size) throw fail("out of bounds");
    const Operation &self = operations[running];
    if (memory->device != PINNED && memory->device != self.device) throw fail("on another device");
    History *history = memory->history + (address - memory->address), before{}, after{};
    for (size_t i = 0; i < size; i++) {
        History &byte = history[i];
        if (!i || byte.writer != before.writer || byte.readers[0] != before.readers[0] ||
            byte.readers[1] != before.readers[1]) {
            before = after = byte;
            require_order(byte.writer);
            if (writes) {
                for (uint32_t reader : byte.readers) require_order(reader);
                after = {running, {}};
            } else if (byte.readers[0] != running) {
                if (operations[byte.readers[0]].stream != self.stream) after.readers[1] = byte.readers[0];
                after.readers[0] = running;
            }
        }
        byte = after;
    }
    return memory->bytes + (address - memory->address);
}

// Streams

inline Stream *new_stream(int device) { return &streams.emplace_back(Stream{int(streams.size()), device}); }

inline void enqueue(Stream *stream, std::string name, std::function<void()> body, bool on_host = false) {
    stream->clock.join(host_clock);
    size_t number = stream->clock.of(stream->id) + 1;
    stream->queue.push_back(operations.size());
    operations.push_back({name, stream->id, stream->device, number, stream->clock, body, on_host});
    stream->clock.finished[stream->id] = number;
}

inline bool reached(const Clock &clock) {
    for (auto [stream, count] : clock.finished)
        if (streams[stream].finished < count) return false;
    return true;
}

// Runs just the work that `clock` names. The caller holds the lock.
inline void run_to(const Clock clock) {
    for (auto [id, count] : clock.finished) {
        Stream &stream = streams[id];
        while (stream.finished < count) {
            uint32_t next = stream.queue.front();
            Operation &operation = operations[next];
            if (stream.running) {
                progress.wait(lock);
            } else if (!reached(operation.after)) {
                run_to(operation.after);
            } else {
                stream.running = true;
                running = next;
                if (operation.on_host) {
                    lock.unlock();
                    operation.body();
                    lock.lock();
                } else if (fault.empty()) {
                    try {
                        operation.body();
                    } catch (Fault &error) {
                        fault = error.what;
                    }
                }
                running = 0;
                operation.body = nullptr;
                stream.running = false;
                stream.queue.pop_front();
                stream.finished++;
                progress.notify_all();
            }
        }
    }
}

}  // namespace stand_in
