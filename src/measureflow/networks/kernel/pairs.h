// A kernel of pairs on a CPU: the sum of sum.h, with z = rate |u - v|^2. The outer vectors are the
// points' weights. If there are tangents, both sides' points have one.
//
// A mirrored sum has one weight for each point and no tangents. It has a task for each two parts,
// a and b, of the one side, which writes a's rows of partial result b and b's rows of partial result
// a. So no two tasks share a number.
#pragma once
#include "gaps.h"

#define STRETCH_BLOCKS (512 / BLOCK)  // a chunk meets this many before its lanes are added up

static int64_t pairs_tasks(const Sum *sum) {
  return sum->mirrored ? sum->parts * (sum->parts + 1) / 2 : block_tasks(sum);
}

static int64_t mirror_bytes(const Sum *sum) {
  return (sum->inner_size + 1) * CHUNK * sizeof(vec);
}

static int64_t pairs_scratch_bytes(const Sum *sum) {
  const int64_t block = block_scratch_bytes(sum);
  return sum->mirrored ? mirror_bytes(sum) + STRETCH_BLOCKS * block : block;
}

// Adds up the lanes of size x CHUNK vectors, into `rows` rows of the result.
static void add_mirror(const vec *mirror, int64_t size, int64_t rows, real *result) {
  for (int64_t c = 0; c < size; c++)
    for (int64_t row = 0; row < rows; row += LANES) {
      vec square[LANES], total = {0};
      transpose_square((const real *)(mirror + c * CHUNK + row), LANES, (real *)square, LANES, 0);
      UNROLLED for (int i = 0; i < LANES; i++) total += square[i];
      for (int i = 0; i < smaller(LANES, rows - row); i++) result[(row + i) * size + c] += total[i];
    }
}

// The usual case, one weight for each point and no tangents, in one loop over the pairs.
INLINE void weigh(int mirrored, Gaps gaps, real rate, const Vectors *weights, int64_t start,
                  vec *pulls, vec *mirror) {
  vec own[STRIP], total[STRIP];
  UNROLLED for (int s = 0; s < STRIP; s++) own[s] = weights->own[s], total[s] = splat(0);
  for (int64_t row = 0; row < gaps.rows; row += GAP_ROWS) {
    vec squares[GAP_ROWS][STRIP];
    gap_dots(gaps, gaps, row, squares);
    UNROLLED for (int r = 0; r < GAP_ROWS; r++) {
      const real weight = row + r < gaps.rows ? weights->other[start + row + r] : 0;
      vec back = mirrored ? mirror[row + r] : splat(0);
      UNROLLED for (int s = 0; s < STRIP; s++) {
        const Jet at = chosen_jet(rate * squares[r][s]);
        total[s] += at.value * weight, back += at.value * own[s];
        pulls[(row + r) * STRIP + s] = at.slope * (own[s] * weight);
      }
      if (mirrored) mirror[row + r] = back;
    }
  }
  UNROLLED for (int s = 0; s < STRIP; s++) weights->sums[s] += total[s];
}

// The only column in which a block has weights other than zero, as in SVGD; or -1.
static int64_t only_column(const Vectors *weights) {
  int64_t found = -1;
  for (int64_t at = 0; at < weights->size * BLOCK; at++)
    if (((const real *)weights->own)[at] != 0) {
      if (found >= 0 && found != at / BLOCK) return -1;
      found = at / BLOCK;
    }
  return found;
}

// `pair_up` and `activate` in one, for a block with such a column.
static __attribute__((noinline)) void weigh_column(const Vectors *weights, int64_t column,
                                                   int64_t start, int64_t rows, Tiles *tiles) {
  const int64_t size = weights->size;
  const real *other = weights->other + start * size + column;
  vec own[STRIP], *z = tiles->z, *gain = tiles->gain;
  UNROLLED for (int s = 0; s < STRIP; s++) own[s] = weights->own[column * STRIP + s];
  for (int64_t row = 0; row < rows; row++, z += STRIP, gain += STRIP) {
    const real weight = other[row * size];
    Jet at[STRIP];
    UNROLLED for (int s = 0; s < STRIP; s++) at[s] = chosen_jet(z[s]);
    UNROLLED for (int s = 0; s < STRIP; s++)
      z[s] = at[s].value, gain[s] = at[s].slope * (own[s] * weight);
  }
}

static void meet(const Sum *sum, const Block *block, int64_t column, int64_t start, int64_t rows,
                 vec *mirror) {
  const int wanted = wanted_of(sum);
  const Gaps gaps = gaps_of(&block->inner, start, rows);
  const Vectors *weights = &block->outer;
  Tiles on_stack, *tiles = &on_stack;
  vec *z_tangent = wanted & TANGENTS ? tiles->z_tangent : NULL;
  vec *gain_tangent = wanted & TANGENTS ? tiles->gain_tangent : NULL;

  if (mirror) weigh(1, gaps, *sum->rate, weights, start, tiles->gain, mirror + gaps.size * CHUNK);
  else if (weights->size == 1 && !z_tangent)
    weigh(0, gaps, *sum->rate, weights, start, tiles->gain, NULL);
  else {
    squared_gaps(gaps, *sum->rate, tiles->z);
    if (z_tangent)
      gap_products(gaps, gap_tangents_of(&block->inner, start, rows), 2 * *sum->rate, z_tangent);
    if (column >= 0 && !z_tangent) weigh_column(weights, column, start, rows, tiles);
    else {
      if (wanted & GAINS) pair_up(weights, start, rows, tiles->gain, gain_tangent);
      activate((Pass){wanted, 0, rows, tiles->z, tiles->z}, tiles);
    }
    if (wanted & VALUES) gather(weights, start, rows, tiles->z, z_tangent);
  }
  if (!(wanted & GAINS)) return;
  gather_gaps(gaps, gain_tangent ? gain_tangent : tiles->gain, block->inner.sums, mirror);
  if (gain_tangent)
    gather_gaps(gap_tangents_of(&block->inner, start, rows), tiles->gain, block->inner.sums, NULL);
}

// The own members from `first` to `last`, against one part of the other side, with no mirror.
static void one_way(const Sum *sum, int64_t first, int64_t last, int64_t part, void *scratch) {
  const int64_t end = part_start(sum->other.count, sum->parts, part + 1);
  for (; first < last; first += BLOCK) {
    const Block block = load_block(sum, first, scratch);
    const int64_t column = block.outer.own && sum->inner_result ? only_column(&block.outer) : -1;
    for (int64_t start = part_start(sum->other.count, sum->parts, part); start < end; start += CHUNK)
      meet(sum, &block, column, start, smaller(CHUNK, end - start), NULL);
    store_block(sum, part, &block);
  }
}

static void both_ways(const Sum *sum, int64_t a, int64_t b, void *scratch) {
  const int64_t n = sum->own.count, d = sum->inner_size;
  const int64_t last = part_start(n, sum->parts, a + 1);
  const int64_t from = part_start(n, sum->parts, b), end = part_start(n, sum->parts, b + 1);
  real *inner = sum->inner_result ? sum->inner_result + a * n * d : NULL;
  real *outer = sum->outer_result ? sum->outer_result + a * n : NULL;
  if (inner) memset(inner + from * d, 0, (end - from) * d * sizeof(real));
  if (outer) memset(outer + from, 0, (end - from) * sizeof(real));
  vec *mirror = scratch;
  char *rooms = (char *)scratch + mirror_bytes(sum);

  for (int64_t first = part_start(n, sum->parts, a); first < last;) {
    Block blocks[STRETCH_BLOCKS];
    int count = 0;
    for (; count < STRETCH_BLOCKS && first < last; count++, first += BLOCK)
      blocks[count] = load_block(sum, first, (vec *)(rooms + count * block_scratch_bytes(sum)));
    for (int64_t start = from; start < end; start += CHUNK) {
      const int64_t rows = smaller(CHUNK, end - start);
      memset(mirror, 0, mirror_bytes(sum));
      for (int i = 0; i < count; i++) meet(sum, blocks + i, -1, start, rows, mirror);
      if (inner) add_mirror(mirror, d, rows, inner + start * d);
      if (outer) add_mirror(mirror + d * CHUNK, 1, rows, outer + start);
    }
    for (int i = 0; i < count; i++) store_block(sum, b, blocks + i);
  }
}

static void pairs_task(const Sum *sum, int64_t task, void *scratch) {
  const int64_t n = sum->own.count, blocks = ceil_div(n, BLOCK);
  if (!sum->mirrored) {
    one_way(sum, task % blocks * BLOCK, task % blocks * BLOCK + 1, task / blocks, scratch);
    return;
  }
  int64_t a = task, b = 0;
  while (a > b) a -= ++b;
  if (a < b) both_ways(sum, a, b, scratch);
  else one_way(sum, part_start(n, sum->parts, a), part_start(n, sum->parts, a + 1), a, scratch);
}
