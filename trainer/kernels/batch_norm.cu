// BatchNorm over groups of consecutive samples, for all the groups in one launch; batch_norm.py drives it.
// There are no headers, so that NVRTC needs no toolkit and tests can run this file on the host.
//
// Activations are channels-last: a matrix with a row for each cell of each sample. A block takes one chunk
// of one group's rows, and 64 channels. A thread takes four neighbouring channels of every eighth row.
// Nothing is added atomically, so results repeat, and a group's do not depend on the other groups.

typedef unsigned int u32;
typedef long long i64;

struct alignas(16) Floats { float at[4]; };
struct alignas(8) Bfloats { u32 pairs[2]; };

// Mirrors Arguments in batch_norm.py.
struct Layer {
  const void* values;    // (rows, C) float32 or bf16
  const void* gradient;  // (rows, C) that of the output
  void* out;             // (rows, C) the output, or the gradient of the values
  double* sums;          // (G, chunks, 2, C)
  const double* totals;  // (G, 2, C) the sums, added over the chunks
  float* statistics;     // (G, 3, C) the mean, one over the deviation, and that times the weight
  float* trend;          // (G, 2, C) the gradient's mean, and its slope along the values
  const float *weight, *bias;
  float *running_mean, *running_var, *weight_gradient, *bias_gradient;
  int groups, samples, larger;  // each group has that many samples, and the first `larger` one more
  int cells, channels, chunks;
  float momentum, eps;
};

#define DEVICE static __device__ __forceinline__
#define KERNEL extern "C" __global__ void __launch_bounds__(128)
#define EACH(i) _Pragma("unroll") for (int i = 0; i < 4; ++i)

constexpr int BLOCK_CHANNELS = 64, LANES = BLOCK_CHANNELS / 4, STRIPES = 128 / LANES;

DEVICE Floats widened(Floats vector) { return vector; }
DEVICE Floats widened(Bfloats vector) {
  Floats wide;
  EACH(i) wide.at[i] = __uint_as_float(i % 2 ? vector.pairs[i / 2] & 0xffff0000u : vector.pairs[i / 2] << 16);
  return wide;
}

DEVICE u32 nearest_bfloat(float value) {
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}
DEVICE void store(Floats* place, Floats vector) { *place = vector; }
DEVICE void store(Bfloats* place, Floats vector) {
  *place = {{nearest_bfloat(vector.at[0]) | nearest_bfloat(vector.at[1]) << 16,
             nearest_bfloat(vector.at[2]) | nearest_bfloat(vector.at[3]) << 16}};
}

DEVICE i64 rows_of(const Layer& layer, int group) {
  return (i64)(layer.samples + (group < layer.larger)) * layer.cells;
}

// A thread's work. One beyond the last channel has no rows, and reads the parameters of the first.
struct Share {
  int group, channel;
  i64 first, stop;
};

DEVICE Share share_of(const Layer& layer) {
  const int group = blockIdx.x / layer.chunks, chunk = blockIdx.x % layer.chunks;
  const int channel = blockIdx.y * BLOCK_CHANNELS + threadIdx.x % LANES * 4;
  if (channel >= layer.channels) return {group, 0, 0, 0};
  const i64 start = ((i64)group * layer.samples + (group < layer.larger ? group : layer.larger)) * layer.cells;
  const i64 rows = rows_of(layer, group), length = (rows + layer.chunks - 1) / layer.chunks;
  const i64 end = (chunk + 1) * length;
  return {group, channel, start + chunk * length + threadIdx.x / LANES, start + (end < rows ? end : rows)};
}

DEVICE i64 vector_at(const Layer& layer, const Share& share, i64 row) {
  return row * (layer.channels / 4) + share.channel / 4;
}

// The thread's channels in one row of a (G, height, C) table.
DEVICE Floats entry(const float* table, int height, int row, const Layer& layer, const Share& share) {
  return ((const Floats*)table)[vector_at(layer, share, (i64)share.group * height + row)];
}

// Calls `visit(place, values, gradient)` for each row. Four are loaded at a time, to hide the latency.
template <class Vector, bool BACKWARD, class Visit>
DEVICE void each_row(const Layer& layer, const Share& share, Visit visit) {
  for (i64 row = share.first; row < share.stop; row += 4 * STRIPES) {
    Vector values[4] = {}, gradient[4] = {};
    EACH(k) if (row + k * STRIPES < share.stop) {
      const i64 place = vector_at(layer, share, row + k * STRIPES);
      values[k] = ((const Vector*)layer.values)[place];
      if (BACKWARD) gradient[k] = ((const Vector*)layer.gradient)[place];
    }
    EACH(k) if (row + k * STRIPES < share.stop)
      visit(vector_at(layer, share, row + k * STRIPES), widened(values[k]), widened(gradient[k]));
  }
}

// Adds up two sums for each channel over the block's threads, into `layer.sums`.
DEVICE void add_over_block(const Layer& layer, const double (&sums)[2][4]) {
  __shared__ double parts[STRIPES][2][BLOCK_CHANNELS];
  EACH(i) {
    parts[threadIdx.x / LANES][0][threadIdx.x % LANES * 4 + i] = sums[0][i];
    parts[threadIdx.x / LANES][1][threadIdx.x % LANES * 4 + i] = sums[1][i];
  }
  __syncthreads();
  const int which = threadIdx.x / BLOCK_CHANNELS, column = threadIdx.x % BLOCK_CHANNELS;
  const int channel = blockIdx.y * BLOCK_CHANNELS + column;
  double total = 0;
  for (int stripe = 0; stripe < STRIPES; ++stripe) total += parts[stripe][which][column];
  if (channel < layer.channels) layer.sums[((i64)blockIdx.x * 2 + which) * layer.channels + channel] = total;
}

// Of the values and their squares. float32 would lose a small variance beside a large mean, so a thread
// sums the distances from its first row, and only float64 sees the squares of the values themselves.
template <class Vector>
DEVICE void sum_values_of(const Layer& layer) {
  const Share share = share_of(layer);
  Floats origin = {}, distances = {}, squares = {};
  int count = 0;
  each_row<Vector, false>(layer, share, [&](i64, Floats values, Floats) {
    if (count++ == 0) origin = values;
    EACH(i) {
      const float distance = values.at[i] - origin.at[i];
      distances.at[i] += distance, squares.at[i] += distance * distance;
    }
  });
  double sums[2][4];
  EACH(i) {
    sums[0][i] = (double)count * origin.at[i] + distances.at[i];
    sums[1][i] = (sums[0][i] + distances.at[i]) * origin.at[i] + squares.at[i];
  }
  add_over_block(layer, sums);
}

template <class Vector>
DEVICE void normalise_as(const Layer& layer) {
  const Share share = share_of(layer);
  const Floats mean = entry(layer.statistics, 3, 0, layer, share);
  const Floats scale = entry(layer.statistics, 3, 2, layer, share);
  Floats bias;
  EACH(i) bias.at[i] = layer.bias[share.channel + i];  // one by one: ZeRO's flat buffers are not aligned
  each_row<Vector, false>(layer, share, [&](i64 place, Floats values, Floats) {
    EACH(i) values.at[i] = (values.at[i] - mean.at[i]) * scale.at[i] + bias.at[i];
    store((Vector*)layer.out + place, values);
  });
}

// Of the gradient, and of its product with the centred values.
template <class Vector>
DEVICE void sum_gradients_of(const Layer& layer) {
  const Share share = share_of(layer);
  const Floats mean = entry(layer.statistics, 3, 0, layer, share);
  Floats gradients = {}, products = {};
  each_row<Vector, true>(layer, share, [&](i64, Floats values, Floats gradient) {
    EACH(i) gradients.at[i] += gradient.at[i], products.at[i] += gradient.at[i] * (values.at[i] - mean.at[i]);
  });
  double sums[2][4];
  EACH(i) sums[0][i] = gradients.at[i], sums[1][i] = products.at[i];
  add_over_block(layer, sums);
}

template <class Vector>
DEVICE void propagate_as(const Layer& layer) {
  const Share share = share_of(layer);
  const Floats mean = entry(layer.statistics, 3, 0, layer, share);
  const Floats scale = entry(layer.statistics, 3, 2, layer, share);
  const Floats level = entry(layer.trend, 2, 0, layer, share), slope = entry(layer.trend, 2, 1, layer, share);
  each_row<Vector, true>(layer, share, [&](i64 place, Floats values, Floats gradient) {
    EACH(i) gradient.at[i] -= level.at[i] + slope.at[i] * (values.at[i] - mean.at[i]);
    EACH(i) gradient.at[i] *= scale.at[i];
    store((Vector*)layer.out + place, gradient);
  });
}

KERNEL sum_values(Layer layer, int bf16) { bf16 ? sum_values_of<Bfloats>(layer) : sum_values_of<Floats>(layer); }
KERNEL normalise(Layer layer, int bf16) { bf16 ? normalise_as<Bfloats>(layer) : normalise_as<Floats>(layer); }
KERNEL sum_gradients(Layer layer, int bf16) {
  bf16 ? sum_gradients_of<Bfloats>(layer) : sum_gradients_of<Floats>(layer);
}
KERNEL propagate(Layer layer, int bf16) { bf16 ? propagate_as<Bfloats>(layer) : propagate_as<Floats>(layer); }

// In these two, a thread takes one channel of every group.
KERNEL find_statistics(Layer layer, int) {
  const int channel = blockIdx.y * blockDim.x + threadIdx.x, width = layer.channels;
  if (channel >= width) return;
  double means = 0, variances = 0;
  for (int group = 0; group < layer.groups; ++group) {
    const double* totals = layer.totals + (i64)group * 2 * width + channel;
    float* statistics = layer.statistics + (i64)group * 3 * width + channel;
    const double rows = rows_of(layer, group), mean = totals[0] / rows;
    const double spread = totals[width] / rows - mean * mean, variance = spread < 0 ? 0 : spread;
    const double inverse = 1 / sqrt(variance + layer.eps);
    statistics[0] = mean, statistics[width] = inverse, statistics[2 * width] = inverse * layer.weight[channel];
    means += mean, variances += variance * rows / (rows - 1);
  }
  layer.running_mean[channel] += layer.momentum * (means / layer.groups - layer.running_mean[channel]);
  layer.running_var[channel] += layer.momentum * (variances / layer.groups - layer.running_var[channel]);
}

KERNEL find_trend(Layer layer, int) {
  const int channel = blockIdx.y * blockDim.x + threadIdx.x, width = layer.channels;
  if (channel >= width) return;
  double weight_gradient = 0, bias_gradient = 0;
  for (int group = 0; group < layer.groups; ++group) {
    const double* totals = layer.totals + (i64)group * 2 * width + channel;
    float* trend = layer.trend + (i64)group * 2 * width + channel;
    const double rows = rows_of(layer, group), inverse = layer.statistics[((i64)group * 3 + 1) * width + channel];
    trend[0] = totals[0] / rows, trend[width] = totals[width] / rows * inverse * inverse;
    bias_gradient += totals[0], weight_gradient += totals[width] * inverse;
  }
  layer.weight_gradient[channel] = weight_gradient, layer.bias_gradient[channel] = bias_gradient;
}
