// Marks and witnesses on a CUDA device. `_watch/device/marks.py` is the reference.
#pragma once

#include <c10/util/ArrayRef.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>
#include <unordered_map>
#include <vector>

namespace saferepr {

// These two are laid out as the structures of the same names in `_watch/device/native_lanes.py`.
struct Driver {
  int (*get_context)(void**);
  int (*push_context)(void*);
  int (*pop_context)(void**);
  int (*is_capturing)(void* stream, int*);
  int (*copy_to_host)(void* to, uint64_t from, size_t size, void* stream);
  int (*write_word)(void* stream, uint64_t to, uint32_t value, unsigned flags);
};

struct LaneAddresses {
  const Driver* driver;
  void *context, *stream;
  uint64_t word_on_device;
  const volatile uint32_t* word;
  std::atomic<uint64_t>* issued;
  char* witnesses;
  size_t witness_blocks, witness_limit;
  // These make up for resets of the allocator's statistics.
  const int64_t *earlier_allocations, *earlier_segment_changes;
};

struct Witness {
  uintptr_t address;
  size_t size, offset;  // The offset is that of its copy, in the arena.
};

// The marks of one thread on one stream. A call lies between an odd mark and the next.
class Lane {
 public:
  explicit Lane(const LaneAddresses& addresses) : at(addresses) {}

  uint64_t reached() const {
    const uint32_t word = *at.word;  // It is read first, so that it cannot be ahead.
    const uint64_t issued = *at.issued;
    return issued - static_cast<uint32_t>(issued - word);
  }

  bool is_capturing() const {
    if (at.stream == nullptr) return false;  // The default stream cannot be captured.
    const InContext in_context(at);
    int status = 0;
    at.driver->is_capturing(at.stream, &status);
    return status != 0;
  }

  // False if the driver refuses, as it does once an error has surfaced.
  bool enter(c10::ArrayRef<Witness> witnesses) const {
    const InContext in_context(at);
    for (const auto& [address, size, offset] : witnesses) {
      if (at.driver->copy_to_host(at.witnesses + offset, address, size, at.stream) != 0)
        return false;
    }
    return mark();
  }

  // A failure needs no handling: the mark never lands, which is what a fault looks like.
  void leave() const {
    const InContext in_context(at);
    mark();
  }

  const LaneAddresses at;

 private:
  // Autograd's threads have no context, and an operand need not be on the current device.
  class InContext {
   public:
    explicit InContext(const LaneAddresses& lane) : driver_(*lane.driver) {
      void* current = nullptr;
      driver_.get_context(&current);
      has_pushed_ = current != lane.context && driver_.push_context(lane.context) == 0;
    }
    InContext(const InContext&) = delete;
    InContext& operator=(const InContext&) = delete;
    ~InContext() {
      void* popped = nullptr;
      if (has_pushed_) driver_.pop_context(&popped);
    }

   private:
    const Driver& driver_;
    bool has_pushed_;
  };

  bool mark() const {
    const auto number = static_cast<uint32_t>(++*at.issued);
    if (at.driver->write_word(at.stream, at.word_on_device, number, 0) == 0) return true;
    if (number % 2 == 1) --*at.issued;
    return false;
  }
};

// Hands out room for witnesses. The GIL guards it.
class Arena {
 public:
  // The room stays taken until the lane has left its next call.
  std::optional<size_t> claim(size_t size, const Lane& lane) {
    claims_.resize(lane.at.witness_blocks);
    if (used_ + size > lane.at.witness_limit && !open_a_free_block()) return std::nullopt;
    const size_t offset = (block_ * lane.at.witness_limit) + used_;
    used_ += (size + kAlignment - 1) / kAlignment * kAlignment;
    claims_[block_][&lane] = *lane.at.issued + 2;
    return offset;
  }

 private:
  static constexpr size_t kAlignment = 64;

  bool open_a_free_block() {
    const auto has_passed = [](const auto& claim) {
      return claim.first->reached() >= claim.second;
    };
    for (size_t block = 0; block < claims_.size(); block++) {
      if (!std::ranges::all_of(claims_[block], has_passed)) continue;
      claims_[block].clear();
      block_ = block;
      used_ = 0;
      return true;
    }
    return false;
  }

  // For each block, this holds the mark that each lane must pass before it is free again.
  std::vector<std::unordered_map<const Lane*, uint64_t>> claims_;
  size_t block_ = 0, used_ = 0;
};

}  // namespace saferepr
