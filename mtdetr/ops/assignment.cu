// Exact minimum-cost assignment by shortest augmenting paths (Jonker and Volgenant), one block for each problem.
//
// Of the copies of present targets and the queries, whichever are fewer are the rows, and the others the columns. Rows
// join one at a time, each by a Dijkstra search for a free column. Thread t looks after columns t, t + blockDim.x, ...
//
// No loop waits on a number's value: each round of a search closes one column, and there is always a free one.

constexpr unsigned ALL_LANES = 0xffffffffu, LAST = 0xffffffffu, TAKEN = 0x80000000u;
constexpr int WARP = 32, NONE = -1;

// Bits that compare as the floats do.
__device__ inline unsigned ordered(float number) {
  unsigned bits = __float_as_uint(number);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

__device__ inline float unordered(unsigned bits) { return __uint_as_float(bits >> 31 ? bits & 0x7fffffffu : ~bits); }

// A column that a search could close next. At equal distances a free one is nearer, which ends the search sooner.
struct Candidate {
  unsigned distance;  // ordered
  unsigned column;    // with TAKEN set if it has a row
};

__device__ inline unsigned warp_minimum(unsigned own) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(ALL_LANES, own);
#else
  for (int apart = WARP / 2; apart > 0; apart /= 2) own = min(own, __shfl_xor_sync(ALL_LANES, own, apart));
  return own;
#endif
}

__device__ inline Candidate nearest_in_warp(Candidate own) {
  unsigned distance = warp_minimum(own.distance);
  return {distance, warp_minimum(own.distance == distance ? own.column : LAST)};
}

// Successive calls must not share `of_warps`, since a fast warp may offer again before a slow one has read.
__device__ inline Candidate nearest_in_block(Candidate own, Candidate* of_warps) {
  unsigned lane = threadIdx.x % WARP;
  own = nearest_in_warp(own);
  if (lane == 0) of_warps[threadIdx.x / WARP] = own;
  __syncthreads();
  return nearest_in_warp(lane < blockDim.x / WARP ? of_warps[lane] : Candidate{LAST, LAST});
}

// cost [L, B, T, Q] and present [B, T] -> query_of [L, B, copies * T], which arrives filled with NONE.
// Each problem works in its own part of integers [L, B, 7, longer] and reals [L, B, 3, longer], where `longer` is the
// greater of copies * T and Q.
extern "C" __global__ __launch_bounds__(1024) void assign(const float* cost, const bool* present, long long* query_of,
                                                          int* integers, float* reals, int images, int targets,
                                                          int queries, int copies) {
  __shared__ Candidate of_warps[2][WARP];
  __shared__ int found;
  const size_t problem = blockIdx.x, longer = max(copies * targets, queries);
  const int thread = threadIdx.x, threads = blockDim.x;
  cost += problem * targets * queries;
  present += problem % images * targets;
  query_of += problem * copies * targets;
  integers += problem * 7 * longer;
  reals += problem * 3 * longer;

  int* present_targets = integers;
  int *row_offset = integers + longer, *column_offset = integers + 2 * longer;  // their sum is a place in `cost`
  int *column_of = integers + 3 * longer, *row_of = integers + 4 * longer;
  int *reached_from = integers + 5 * longer, *closed = integers + 6 * longer;
  float *row_price = reals, *column_price = reals + longer, *distance = reals + 2 * longer;

  if (thread == 0) {
    int count = 0;
    for (int target = 0; target < targets; target++)
      if (present[target]) present_targets[count++] = target;
    found = count;
  }
  __syncthreads();
  const int count = found, wanted = copies * count;
  const bool targets_are_rows = wanted <= queries;
  const int rows = min(wanted, queries), columns = max(wanted, queries);
  int *target_offset = targets_are_rows ? row_offset : column_offset;
  int *query_offset = targets_are_rows ? column_offset : row_offset;
  for (int index = thread; index < columns; index += threads) {
    if (index < wanted) target_offset[index] = present_targets[index % count] * queries;
    query_offset[index] = index;
    column_of[index] = row_of[index] = NONE;
    row_price[index] = column_price[index] = 0;
  }
  __syncthreads();

  unsigned round = 0;
  for (int joining = 0; joining < rows; joining++) {
    int row = joining, last = NONE;  // the column that was closed last
    float reached = 0;
    while (row != NONE) {
      const float* costs = cost + row_offset[row];
      const float start = reached - row_price[row];
      const bool first = last == NONE;
      Candidate nearest = {LAST, LAST};
      for (int column = thread; column < columns; column += threads) {
        // All read before anything is written, so that the loads overlap.
        const float through_row = start + costs[column_offset[column]] - column_price[column];
        const unsigned tagged = column | (row_of[column] == NONE ? 0 : TAKEN);
        float shortest = distance[column];
        const bool is_closed = !first && (closed[column] || column == last);
        if (first || column == last) closed[column] = is_closed;
        if (is_closed) continue;
        if (first || through_row < shortest) {
          distance[column] = shortest = through_row;
          reached_from[column] = row;
        }
        const unsigned bits = ordered(shortest);
        if (bits < nearest.distance || (bits == nearest.distance && tagged < nearest.column)) nearest = {bits, tagged};
      }
      nearest = nearest_in_block(nearest, of_warps[round++ % 2]);
      reached = unordered(nearest.distance);
      last = nearest.column & ~TAKEN;
      row = row_of[last];
    }

    for (int column = thread; column < columns; column += threads) {
      if (!closed[column]) continue;
      const float gap = reached - distance[column];
      row_price[row_of[column]] += gap;
      column_price[column] -= gap;
    }
    __syncthreads();
    if (thread == 0) {
      row_price[joining] += reached;
      for (int column = last; column != NONE;) {  // each row on the path moves one column along it
        const int moving = reached_from[column], vacated = column_of[moving];
        row_of[column] = moving;
        column_of[moving] = column;
        column = vacated;
      }
    }
    __syncthreads();
  }

  const int* partner = targets_are_rows ? column_of : row_of;
  for (int index = thread; index < wanted; index += threads)
    query_of[index / count * targets + present_targets[index % count]] = partner[index];
}
