// Grouped matrix products: each run of rows meets its own matrix. A plain product has one group.
#pragma once

#include "matrices.h"

namespace mimo {

constexpr Index kBlockBytes = 192 << 10;  // Of a packed block of the right operand, which stays in L2.
constexpr Index kStreamBytes = 2 << 20;   // Of a block that is read only once.
constexpr Index kMostStreamingRows = 64;
constexpr Index kLeastTaskRows = 256;  // Over fewer, packing a block again is not worth it.

struct Group {
  Index index, first, rows;
};

// Sizes that overrun the rows are cut short.
inline std::vector<Group> groups_of(const int32_t* sizes, Index count, Index rows) {
  std::vector<Group> groups;
  for (Index index = 0, first = 0; index < count; first += groups[index++].rows) {
    groups.push_back({index, first, std::clamp<Index>(sizes[index], 0, rows - first)});
  }
  return groups;
}

// Padding is all zeros, in both passes, and is not worth multiplying.
inline bool is_zero(const Half* row, Index width) {
  if (width > 0 && row[0] & 0x7fff) return false;
  Words bits{};
  for (Index i = 0; i < width; i += kPanel) bits |= load<Words>(row + i, width - i);
  return largest((Floats)(((bits & 0x7fff7fffu) != 0) & 0x3f800000)) == 0;
}

// The groups without their longer runs of zero rows.
inline std::vector<Group> without_padding(const std::vector<Group>& groups, const Half* x, Index width) {
  constexpr Index kLongestGap = 32;  // Each part reads the matrix again.
  std::vector<Group> parts;
  for (Group group : groups) {
    Index last = -kLongestGap - 1;
    for (Index row = group.first; row < group.first + group.rows; ++row) {
      if (is_zero(x + row * width, width)) continue;
      if (row - last > kLongestGap) parts.push_back({group.index, row, 0});
      parts.back().rows = row + 1 - parts.back().first, last = row;
    }
  }
  return parts;
}

// Some rows of a group's result, in some panels of its columns.
struct Block {
  Group group;
  Index row, rows, column, columns;
};

// Cuts a result into blocks that fit the cache, and into a multiple of `tasks` where its width allows.
inline void add_blocks(std::vector<Block>& blocks, Group group, Index rows, Index width, Index depth,
                       Index tasks, Index bytes = kBlockBytes) {
  if (rows == 0 || width == 0) return;
  Index panels = ceil_div(width, kPanel);
  Index fitting = std::max<Index>(1, bytes / std::max<Index>(1, steps_of(depth) * sizeof(Step)));
  Index across = std::min(panels, ceil_div(ceil_div(panels, fitting), tasks) * tasks);
  Index down = std::clamp<Index>(rows / kLeastTaskRows, 1, ceil_div(4 * tasks, across));
  Index height = ceil_div(ceil_div(rows, down), kPanel) * kPanel;
  for (Index row = 0; row < rows; row += height) {
    for (Index i = 0; i < across; ++i) {
      Index start = i * panels / across * kPanel, stop = std::min(width, (i + 1) * panels / across * kPanel);
      blocks.push_back({group, row, std::min(height, rows - row), start, stop - start});
    }
  }
}

inline Index tasks_for_each(const std::vector<Group>& groups) {
  Index busy = std::count_if(groups.begin(), groups.end(), [](Group group) { return group.rows > 0; });
  return busy >= 2 * Pool::get().size() ? 1 : Pool::get().size();
}

// With few rows, the time goes to reading the matrix. So each strip is fetched while the one before is used.
template <class Emit>
void multiply_streaming(const Word* a, Index stride, const Matrices& w, const Block& block,
                        const Emit& emit) {
  Index passes = ceil_div(block.rows, kTileRows);  // Each fetches its share of the next strip.
  Index lead = passes == 1 ? 2048 : strip_size(w.depth);
  for (Index panel = 0; panel * kPanel < block.columns; ++panel) {
    Index column = block.column + panel * kPanel;
    StripPanel b{w.corner(block.group.index, column)};
    StreamLookahead ahead{reinterpret_cast<const char*>(b.data + lead),
                          ceil_div(sizeof(Half) * StripPanel::kStride, passes)};
    for (Index first = 0, height; first < block.rows; first += height) {
      height = tile_height(block.rows - first);
      multiply_rows({a + first * stride, stride, 1}, height, b, steps_of(w.depth), ahead,
                    [&](int row, Panel result) { emit(first + row, panel, result); });
    }
  }
}

template <class Out>
auto writer(Out* corner, Index width, Index columns) {
  return [=](Index row, Index panel, Panel result) {
    write(corner + row * width + panel * kPanel, result, columns - panel * kPanel);
  };
}

// y[rows, width] = x[rows, depth] · w[group]. Rows past the last group are zero.
template <class Out>
void product(const Half* x, const Matrices& w, std::vector<Group> groups, Out* y, Index rows) {
  groups = without_padding(groups, x, w.depth);
  Index used = 0, steps = steps_of(w.depth);
  for (Group group : groups) {
    std::fill(y + used * w.width, y + group.first * w.width, Out{});
    used = group.first + group.rows;
  }
  std::fill(y + used * w.width, y + rows * w.width, Out{});
  auto streams = [&](Group group) { return w.order == Order::kStrips && group.rows <= kMostStreamingRows; };
  // A task packs a few rows for itself more quickly than it could fetch them from another core.
  bool packs = kPerWord == 1 || w.depth % 2, each_packs = std::all_of(groups.begin(), groups.end(), streams);
  Index stride = packs ? padded_words(w.depth) : steps;
  const Word* left = reinterpret_cast<const Word*>(x);
  thread_local Scratch scratch;
  if (packs && !each_packs) {
    Word* words = scratch.get<Word>(used * stride);
    for_each_row(used, w.depth,
                 [&](Index row) { pack_row(words + row * stride, x + row * w.depth, w.depth); });
    left = words;
  }
  std::vector<Block> blocks;
  Index tasks = tasks_for_each(groups);
  for (Group group : groups) {
    add_blocks(blocks, group, group.rows, w.width, w.depth, tasks,
               streams(group) ? kStreamBytes : kBlockBytes);
  }
  Pool::get().run(blocks.size(), [&](Index task) {
    const Block& block = blocks[task];
    Index first = block.group.first + block.row, panels = ceil_div(block.columns, kPanel);
    auto emit = writer(y + first * w.width + block.column, w.width, block.columns);
    if (packs && each_packs) {
      Word* words = scratch.get<Word>(block.rows * stride);
      for (Index row = 0; row < block.rows; ++row)
        pack_row(words + row * stride, x + (first + row) * w.depth, w.depth);
      return multiply_streaming(words, stride, w, block, emit);
    }
    if (streams(block.group)) return multiply_streaming(left + first * stride, stride, w, block, emit);
    const Step* right = w.packed(block.group.index, block.column, block.columns);
    Lookahead ahead;
    if (size_t likely_next = task + Pool::get().size(); likely_next < blocks.size()) {
      const Block& next = blocks[likely_next];
      ahead = w.lines(next.group.index, next.column, next.columns);
    }
    multiply(left + first * stride, stride, block.rows, right, panels, steps, emit, ahead);
  });
}

// y[group, height, width] = a[its rows, height]ᵀ · b[its rows, width]: the gradient of the matrices.
template <class Out>
void outer_product(const Half* a, const Half* b, std::vector<Group> groups, Out* y, Index height,
                   Index width) {
  constexpr Index kBand = 4 * kPanel;
  std::vector<Block> blocks;
  std::vector<Index> starts{0};
  Index tasks = tasks_for_each(groups), bands = ceil_div(height, kBand);
  for (Group& group : groups) {
    while (group.rows > 0 && is_zero(a + (group.first + group.rows - 1) * height, height)) --group.rows;
    add_blocks(blocks, group, height, width, group.rows, tasks);
    starts.push_back(starts.back() + ceil_div(height, kPanel) * steps_of(group.rows));
  }
  thread_local Scratch scratch;
  Step* left = scratch.get<Step>(starts.back());
  auto left_at = [&](Group group, Index row) {
    return left + starts[group.index] + row / kPanel * steps_of(group.rows);
  };
  Pool::get().run(groups.size() * bands, [&](Index task) {
    Group group = groups[task / bands];
    Index column = task % bands * kBand;
    pack_strided(left_at(group, column), a + group.first * height + column, height, group.rows,
                 std::min(kBand, height - column));
  });
  Pool::get().run(blocks.size(), [&](Index task) {
    const Block& block = blocks[task];
    Group group = block.group;
    Step* right = packed_block(block.columns, group.rows);
    pack_strided(right, b + group.first * width + block.column, width, group.rows, block.columns);
    Out* corner = y + (group.index * height + block.row) * width + block.column;
    multiply_transposed(left_at(group, block.row), block.rows, right, ceil_div(block.columns, kPanel),
                        steps_of(group.rows), writer(corner, width, block.columns));
  });
}

}  // namespace mimo
