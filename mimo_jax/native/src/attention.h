// Grouped-query attention over packed rows and cached keys, with an online softmax, and its gradient.
//
// A task takes the queries of a few neighbouring tokens that share a KV head. It lists the keys that any of
// them sees, so the work follows what is visible and not the row's length.
#pragma once

#include <cmath>
#include <limits>

#include "few_queries.h"
#include "threads.h"

namespace mimo {

constexpr Index kQueryRows = 96;  // About this many (token, head) pairs make a block,
constexpr Index kKeyChunk = 128;  // which meets this many keys at a time.
constexpr float kHidden = -1e30f;

// One layer of a cache, [pages, kv_heads, size, dim]. Without a table, row b is a ring in page b.
struct Cache {
  const Half *k = nullptr, *v = nullptr;
  const int32_t *lengths = nullptr, *table = nullptr;
  Index pages = 0, size = 0, table_width = 0;
};

// Query i sees key j if j ≤ i < reach[j] and their positions are less than `window` apart.
struct Attention {
  const Half *q, *k, *v;  // [batch, length, heads or kv_heads, dim]
  const int32_t *positions, *reach;
  const float* sinks;  // A logit without a value for each head; null for none.
  Index batch, length, heads, kv_heads, qk_dim, v_dim, window;
  Cache cache;

  Index group() const { return heads / kv_heads; }
  Index block_tokens() const { return std::max<Index>(1, kQueryRows / group()); }
  Index blocks() const { return ceil_div(length, block_tokens()); }
  float scale() const { return 1 / std::sqrt(float(qk_dim)); }

  // Calls take(offset, run, position) for a row's cached keys from `position` on, a run of neighbours at a
  // time. It returns how many it took.
  template <class Take>
  void walk_cache(Index row, Index head, Index position, const Take& take) const {
    if (!cache.k) return;
    Index stop = cache.lengths[row];
    if (cache.table)
      stop = std::min(stop, cache.table_width * cache.size);
    else
      position = std::max(position, stop - cache.size);
    while (position < stop) {
      Index page = cache.table ? cache.table[row * cache.table_width + position / cache.size] : row;
      Index base = (std::clamp<Index>(page, 0, cache.pages - 1) * kv_heads + head) * cache.size;
      Index slot = position % cache.size;
      position += take(base + slot, std::min(cache.size - slot, stop - position), position);
    }
  }
};

INLINE void fetch(const Half* from, Index count) {
  for (Index i = 0; i < count; i += 32) __builtin_prefetch(from + i, 0, 2);
}

// Up to kKeyChunk keys. The masks' columns stand in a Panel's order: even keys, then odd ones.
struct Keys {
  Index count = 0;
  const Half *k[kKeyChunk], *v[kKeyChunk];
  int32_t index[kKeyChunk], reach[kKeyChunk], position[kKeyChunk];

  static Index column(size_t key) { return key / kPanel * kPanel + key % 2 * kLanes + key % kPanel / 2; }
  Index panels() const { return ceil_div(count, kPanel); }

  INLINE void set(Index key, const Half* its_k, const Half* its_v, int32_t its_index, int32_t its_reach,
                  int32_t its_position) {
    Index at = column(key);
    k[key] = its_k, v[key] = its_v, index[at] = its_index, reach[at] = its_reach, position[at] = its_position;
  }

  // Of the kLanes columns from `at`.
  INLINE Ints visible(Index at, int32_t query, int32_t oldest) const {
    return (load<Ints>(index + at) <= query) & (load<Ints>(reach + at) > query) &
           (load<Ints>(position + at) >= oldest);
  }
};

// The real tokens of one block, for one KV head. Row r is head r % group of token r / group.
class Queries {
 public:
  Queries(const Attention& a, Index row, Index head, Index block) : a_(a), row_(row), head_(head) {
    Index start = block * a.block_tokens();
    rows.reserve(std::min(a.length, a.block_tokens()) * a.group());
    for (Index token = start; token < std::min(a.length, start + a.block_tokens()); ++token) {
      int32_t position = a.positions[row * a.length + token];
      if (position < 0) continue;
      int32_t oldest = std::max<Index>(0, position - a.window + 1);
      oldest_of_all_ = std::min(oldest_of_all_, oldest);
      for (Index member = 0; member < a.group(); ++member) {
        rows.push_back({int32_t(token), oldest, head * a.group() + member,
                        (row * a.length + token) * a.heads + head * a.group() + member});
      }
    }
  }

  struct Row {
    int32_t token, oldest;  // The lowest position in its window.
    Index head, offset;     // Its place in [batch, length, heads].
  };
  std::vector<Row> rows;
  Index count() const { return rows.size(); }

  Word* packed(Scratch& scratch, const Half* x, Index dim) const {
    Word* words = scratch.get<Word>(count() * padded_words(dim));
    for (Index r = 0; r < count(); ++r)
      pack_row(words + r * padded_words(dim), x + rows[r].offset * dim, dim);
    return words;
  }

  // Calls visit(keys) with the keys that some query may see, oldest first.
  template <class Visit>
  void for_each_chunk(const Visit& visit, bool fetches = true) const {
    Keys keys;
    auto flush = [&] {
      for (Index key = keys.count; key % kPanel; ++key) keys.set(key, keys.k[0], keys.v[0], 0, 0, 0);
      visit(keys);
      keys.count = 0;
    };
    // Adds up to `run` keys that lie one after another, and returns how many.
    auto add = [&](const Half* k, const Half* v, Index offset, Index run, int32_t index, int32_t reach,
                   int32_t position) {
      Index k_dim = a_.qk_dim, v_dim = a_.v_dim, key = keys.count;
      k += offset * k_dim, v += offset * v_dim;
      // In the sampler a key's place follows from its position, so that prefill and decoding round alike.
      for (; a_.cache.k && key < position % kPanel; ++key) keys.set(key, k, v, 0, 0, 0);
      run = std::min({run, kKeyChunk - key, kKeyChunk - position % kKeyChunk});
      for (Index i = 0; i < run; ++i)
        keys.set(key + i, k + i * k_dim, v + i * v_dim, index, reach, position + i);
      if (fetches) fetch(k, run * k_dim), fetch(v, run * v_dim);
      keys.count = key + run;
      if (keys.count == kKeyChunk || (a_.cache.k && (position + run) % kKeyChunk == 0)) flush();
      return run;
    };
    a_.walk_cache(row_, head_, oldest_of_all_, [&](Index offset, Index run, Index position) {
      return add(a_.cache.k, a_.cache.v, offset, run, -1, std::numeric_limits<int32_t>::max(), position);
    });
    const int32_t *positions = a_.positions + row_ * a_.length, *reach = a_.reach + row_ * a_.length;
    Index first = rows.front().token, start = first;
    while (start > 0 && !(reach[start] > first && positions[start] <= oldest_of_all_)) --start;
    for (Index j = start; j <= rows.back().token; ++j) {
      if (reach[j] > first && positions[j] >= 0)
        add(a_.k, a_.v, (row_ * a_.length + j) * a_.kv_heads + head_, 1, j, reach[j], positions[j]);
    }
    if (keys.count) flush();
  }

 private:
  const Attention& a_;
  Index row_, head_;
  int32_t oldest_of_all_ = std::numeric_limits<int32_t>::max();
};

// The products of one block of queries with one chunk of keys. Each thread has one.
class Chunk {
 public:
  static constexpr Index kPanels = kKeyChunk / kPanel, kWords = kKeyChunk / kPerWord;

  // to[rows, kPanels] = left · sourceᵀ
  void scores(Panel* to, const Word* left, Index rows, const Half* const* source, const Keys& keys, Index dim,
              NoLookahead = {}) {
    Step* right = right_.get<Step>(kPanels * steps_of(dim));
    pack_columns(right, [&](Index j) { return source[j]; }, dim, keys.count);
    multiply(left, padded_words(dim), rows, right, keys.panels(), steps_of(dim),
             [to](Index row, Index panel, Panel result) { to[row * kPanels + panel] = result; });
  }

#if MIMO_AVX2
  void scores(Panel* to, const Word* left, Index rows, const Half* const* source, const Keys& keys, Index dim,
              SpanLookahead& ahead) {
    for (Index panel = 0; panel < keys.panels(); ++panel) {
      multiply_columns(left, padded_words(dim), rows, source + panel * kPanel, dim, ahead,
                       [&](int row, Panel result) { to[row * kPanels + panel] = result; });
    }
  }
#endif

  // to[rows, dim] += weights[rows, kWords] · source
  template <class Ahead = NoLookahead>
  void mix(Panel* to, const Word* weights, Index rows, const Half* const* source, const Keys& keys, Index dim,
           Ahead&& ahead = {}) {
    Index panels = ceil_div(dim, kPanel);
    auto add = [to, panels](Index row, Index panel, Panel result) {
      to[row * panels + panel] = to[row * panels + panel] + result;
    };
    // One tile, as in decoding, reads each number once, so packing would gain nothing.
    if (kPerWord == 1 && rows <= kTileRows && dim % kPanel == 0) {
      for (Index panel = 0; panel < panels; ++panel) {
        multiply_rows({weights, kWords, 1}, rows, ScatteredPanel{source, panel * kPanel}, keys.count, ahead,
                      [&](int row, Panel result) { add(row, panel, result); });
      }
      return;
    }
    Step* right = right_.get<Step>(panels * kWords);
    pack_rows(right, [&](Index j) { return source[j]; }, keys.count, dim);
    multiply(weights, kWords, rows, right, panels, steps_of(keys.count), add);
  }

  // to[each key's index, dim] += weights[rows, kKeyChunk]ᵀ · right
  void spread(Panel* to, const Half* weights, Index rows, const Step* right, const Keys& keys, Index dim) {
    Index panels = ceil_div(dim, kPanel);
    Step* left = right_.get<Step>(kPanels * steps_of(rows));
    pack_rows(left, [&](Index r) { return weights + r * kKeyChunk; }, rows, keys.panels() * kPanel);
    multiply_transposed(left, keys.count, right, panels, steps_of(rows),
                        [&](Index key, Index panel, Panel result) {
                          Panel& total = to[keys.index[Keys::column(key)] * panels + panel];
                          total = total + result;
                        });
  }

 private:
  Scratch right_;
};

inline Panel* zeroed(Scratch& scratch, Index count) {
  return static_cast<Panel*>(
      std::memset(static_cast<void*>(scratch.get<Panel>(count)), 0, count * sizeof(Panel)));
}

inline void write_row(Half* to, const Panel* from, Index dim, float scale) {
  for (Index i = 0; i < dim; i += kPanel) write(to + i, from[i / kPanel] * scale, dim - i);
}

// Clears what belongs to padding in a block of x[batch, length, heads, dim].
template <class T>
void clear_padding(const Attention& a, Index row, Index head, Index block, T* x, Index dim) {
  for (Index token = block * a.block_tokens(); token < std::min(a.length, (block + 1) * a.block_tokens());
       ++token) {
    if (a.positions[row * a.length + token] >= 0) continue;
    std::fill_n(x + ((row * a.length + token) * a.heads + head * a.group()) * dim, a.group() * dim, T{});
  }
}

struct BlockMemory {
  Chunk chunk;
  Scratch q, logits, weights, values, peaks, masses;
};

// One block of a pair of a row and a KV head.
template <class Ahead>
void attend_block(const Attention& a, Index pair, Index block, Ahead& ahead, Half* out, float* normalizers) {
  Index row = pair / a.kv_heads, head = pair % a.kv_heads, v_panels = ceil_div(a.v_dim, kPanel);
  clear_padding(a, row, head, block, out, a.v_dim);
  clear_padding(a, row, head, block, normalizers, 1);
  Queries queries(a, row, head, block);
  Index rows = queries.count();
  if (rows == 0) return;
  thread_local BlockMemory memory;
  BlockMemory& own = memory;
  const Word* q = queries.packed(own.q, a.q, a.qk_dim);
  Panel *logits = own.logits.get<Panel>(rows * Chunk::kPanels), *values = zeroed(own.values, rows * v_panels);
  Word* weights = own.weights.get<Word>(rows * Chunk::kWords);
  float *peaks = own.peaks.get<float>(rows), scale = a.scale();
  Floats* masses = own.masses.get<Floats>(rows);
  for (Index r = 0; r < rows; ++r) {
    peaks[r] = a.sinks ? a.sinks[queries.rows[r].head] : kHidden;
    masses[r] = Floats{a.sinks ? 1.f : 0.f};
  }
  auto add_chunk = [&](const Keys& keys) {
    own.chunk.scores(logits, q, rows, keys.k, keys, a.qk_dim, ahead);
    for (Index r = 0; r < rows; ++r) {
      Floats *line = &logits[r * Chunk::kPanels].even, top = splat(peaks[r]);
      for (Index i = 0; i < 2 * keys.panels(); ++i) {
        Ints visible = keys.visible(i * kLanes, queries.rows[r].token, queries.rows[r].oldest);
        line[i] = select(visible, line[i] * scale, splat(2 * kHidden));
        top = maximum(top, line[i]);
      }
      if (float peak = largest(top); peak > peaks[r]) {
        float shrink = exp(splat(peaks[r] - peak))[0];
        for (Index i = r * v_panels; i < (r + 1) * v_panels; ++i) values[i] = values[i] * shrink;
        masses[r] *= shrink, peaks[r] = peak;
      }
    }
    for (Index r = 0; r < rows; ++r) {
      for (Index panel = 0; panel < keys.panels(); ++panel) {
        Panel x = logits[r * Chunk::kPanels + panel], p = {exp(x.even - peaks[r]), exp(x.odd - peaks[r])};
        masses[r] += p.even + p.odd;
        put_words(weights + r * Chunk::kWords + panel * kPanel / kPerWord, narrow(p));
      }
    }
    own.chunk.mix(values, weights, rows, keys.v, keys, a.v_dim, ahead);
  };
  queries.for_each_chunk(add_chunk, std::is_same_v<Ahead, NoLookahead>);
  for (Index r = 0; r < rows; ++r) {
    float mass = sum(masses[r]);
    write_row(out + queries.rows[r].offset * a.v_dim, values + r * v_panels, a.v_dim, 1 / mass);
    normalizers[queries.rows[r].offset] = peaks[r] + std::log(mass);
  }
}

#if MIMO_AVX2
// Each task takes several pairs, so that it knows which keys come next, and fetches one chunk ahead.
inline void attend_few(const Attention& a, Half* out, float* normalizers) {
  Index pairs = a.batch * a.kv_heads, tasks = std::min(pairs, 4 * Pool::get().size());
  Pool::get().run(tasks, [&](Index task) {
    Index first = task * pairs / tasks, stop = (task + 1) * pairs / tasks;
    std::vector<Span> spans;
    for (Index pair = first; pair < stop; ++pair) {
      Index row = pair / a.kv_heads, oldest = std::max<Index>(0, a.positions[row * a.length] - a.window + 1);
      a.walk_cache(row, pair % a.kv_heads, oldest, [&](Index offset, Index run, Index) {
        run = std::min<Index>(run, kPanel);
        spans.push_back({a.cache.k + offset * a.qk_dim, a.cache.k + (offset + run) * a.qk_dim});
        spans.push_back({a.cache.v + offset * a.v_dim, a.cache.v + (offset + run) * a.v_dim});
        return run;
      });
    }
    spans.push_back({a.q, a.q});
    SpanLookahead ahead{&spans.front(), &spans.back()};
    for (Index i = 0; i < kKeyChunk * (a.qk_dim + a.v_dim); i += 32) ahead.fetch(32);
    for (Index pair = first; pair < stop; ++pair) attend_block(a, pair, 0, ahead, out, normalizers);
  });
}
#endif

// out[batch, length, heads, v_dim], and the logarithm of each softmax's denominator.
inline void attend(const Attention& a, Half* out, float* normalizers) {
#if MIMO_AVX2
  if (a.blocks() == 1 && a.length * a.group() <= kFewQueries && a.qk_dim % 8 == 0)
    return attend_few(a, out, normalizers);
#endif
  Pool::get().run(a.batch * a.kv_heads * a.blocks(), [&](Index task) {
    NoLookahead none;
    Index block = a.blocks() - 1 - task % a.blocks();  // The longest first.
    attend_block(a, task / a.blocks(), block, none, out, normalizers);
  });
}

struct AttentionGradients {
  const Half *out, *d_out;
  const float* normalizers;
  Half *d_q, *d_k, *d_v;
  float* d_normalizers;  // -Σ out · d_out, from which the sinks' gradient follows.
};

// With p = exp(logit - normalizer), d_logit = p · (d_out · v - d_out · out).
inline void add_block_gradients(const Attention& a, const AttentionGradients& g, const Queries& queries,
                                Panel* d_k, Panel* d_v) {
  thread_local struct {
    Chunk chunk;
    Scratch q, d_out, q_rows, d_out_rows, logits, slopes, p, d_logits, d_words, d_q;
  } memory;
  auto& own = memory;
  Index rows = queries.count(), k_panels = ceil_div(a.qk_dim, kPanel);
  auto as_right = [&](Scratch& scratch, const Half* x, Index dim) {
    Step* packed = scratch.get<Step>(ceil_div(dim, kPanel) * steps_of(rows));
    pack_rows(packed, [&](Index r) { return x + queries.rows[r].offset * dim; }, rows, dim);
    return packed;
  };
  const Word *q = queries.packed(own.q, a.q, a.qk_dim), *d_out = queries.packed(own.d_out, g.d_out, a.v_dim);
  const Step *q_rows = as_right(own.q_rows, a.q, a.qk_dim),
             *d_out_rows = as_right(own.d_out_rows, g.d_out, a.v_dim);
  Panel *logits = own.logits.get<Panel>(rows * Chunk::kPanels),
        *slopes = own.slopes.get<Panel>(rows * Chunk::kPanels);
  Half *p = own.p.get<Half>(rows * kKeyChunk), *d_logits = own.d_logits.get<Half>(rows * kKeyChunk);
  Word* d_words = own.d_words.get<Word>(rows * Chunk::kWords);
  Panel* d_q = zeroed(own.d_q, rows * k_panels);
  for (const Queries::Row& row : queries.rows) {
    Panel total{};
    for (Index i = 0, at = row.offset * a.v_dim; i < a.v_dim; i += kPanel) {
      total = total + read(g.out + at + i, a.v_dim - i) * read(g.d_out + at + i, a.v_dim - i);
    }
    g.d_normalizers[row.offset] = -sum(total.even + total.odd);
  }
  float scale = a.scale();
  queries.for_each_chunk([&](const Keys& keys) {
    own.chunk.scores(logits, q, rows, keys.k, keys, a.qk_dim);
    own.chunk.scores(slopes, d_out, rows, keys.v, keys, a.v_dim);
    for (Index r = 0; r < rows; ++r) {
      Queries::Row row = queries.rows[r];
      float normalizer = g.normalizers[row.offset], shift = g.d_normalizers[row.offset];
      auto probability = [&](Floats logit, Index at) {
        return select(keys.visible(at, row.token, row.oldest), exp(logit * scale - normalizer), Floats{});
      };
      for (Index panel = 0, at = 0; panel < keys.panels(); ++panel, at += kPanel) {
        Panel x = logits[r * Chunk::kPanels + panel], slope = slopes[r * Chunk::kPanels + panel];
        Panel weight = {probability(x.even, at), probability(x.odd, at + kLanes)};
        Words d_logit = narrow(weight * Panel{slope.even + shift, slope.odd + shift});
        store(p + r * kKeyChunk + at, narrow(weight));
        store(d_logits + r * kKeyChunk + at, d_logit);
        put_words(d_words + r * Chunk::kWords + at / kPerWord, d_logit);
      }
    }
    own.chunk.mix(d_q, d_words, rows, keys.k, keys, a.qk_dim);
    own.chunk.spread(d_k, d_logits, rows, q_rows, keys, a.qk_dim);
    own.chunk.spread(d_v, p, rows, d_out_rows, keys, a.v_dim);
  });
  for (Index r = 0; r < rows; ++r)
    write_row(g.d_q + queries.rows[r].offset * a.qk_dim, d_q + r * k_panels, a.qk_dim, scale);
}

inline void attention_gradients(const Attention& a, const AttentionGradients& g) {
  // With few rows and KV heads, several tasks share one, each with sums of its own. How many does not follow
  // the threads, so that the result does not either.
  constexpr Index kLeastTasks = 8;
  Index pairs = a.batch * a.kv_heads, parts = 1;
  while (pairs * parts < kLeastTasks && parts < a.blocks()) parts *= 2;
  Index k_panels = ceil_div(a.qk_dim, kPanel), v_panels = ceil_div(a.v_dim, kPanel);
  Index per_task = a.length * (k_panels + v_panels);
  thread_local Scratch scratch;
  Panel* sums = scratch.get<Panel>(pairs * parts * per_task);
  Pool::get().run(pairs * parts, [&](Index task) {
    Index row = task / parts / a.kv_heads, head = task / parts % a.kv_heads;
    Panel* d_k = sums + task * per_task;
    std::fill_n(d_k, per_task, Panel{});
    for (Index block = task % parts; block < a.blocks(); block += parts) {
      clear_padding(a, row, head, block, g.d_q, a.qk_dim);
      clear_padding(a, row, head, block, g.d_normalizers, 1);
      Queries queries(a, row, head, block);
      if (queries.count()) add_block_gradients(a, g, queries, d_k, d_k + a.length * k_panels);
    }
  });
  for_each_row(pairs * a.length, parts * (a.qk_dim + a.v_dim), [&](Index at) {
    Index pair = at / a.length, token = at % a.length;
    Index offset = (pair / a.kv_heads * a.length + token) * a.kv_heads + pair % a.kv_heads;
    auto finish = [&](Panel* first, Half* to, Index dim, float scale) {
      for (Index part = 1; part < parts; ++part) {
        for (Index i = 0; i < ceil_div(dim, kPanel); ++i) first[i] = first[i] + first[part * per_task + i];
      }
      write_row(to + offset * dim, first, dim, scale);
    };
    Panel* d_k = sums + pair * parts * per_task;
    finish(d_k + token * k_panels, g.d_k, a.qk_dim, a.scale());
    finish(d_k + a.length * k_panels + token * v_panels, g.d_v, a.v_dim, 1);
  });
}

}  // namespace mimo
