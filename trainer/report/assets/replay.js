// Repeats the steps that trainer/report/replay.py recorded of a model's `predict`. It knows no model.

const REPLAY_TOLERANCE = 1e-4; // in a probability

// `count` tells float64 from float32.
function unpack(text, count) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < binary.length; at++) bytes[at] = binary.charCodeAt(at);
  return bytes.length === 8 * count ? new Float64Array(bytes.buffer) : new Float32Array(bytes.buffer);
}

const total = (values) => values.reduce((sum, value) => sum + value, 0);
const highest = (values) => values.reduce((most, value) => Math.max(most, value), -Infinity);
const lowest = (values) => values.reduce((least, value) => Math.min(least, value), Infinity);
const cellsOf = (shape) => shape.reduce((count, size) => count * size, 1);

function descending(values) {
  return [...values.keys()].sort((first, second) => values[second] - values[first]);
}

function logSumExp(row) {
  const shift = Number.isFinite(highest(row)) ? highest(row) : 0;
  return shift + Math.log(total(row.map((value) => Math.exp(value - shift))));
}

function logSoftmax(row) {
  const shift = highest(row);
  const shifted = row.map((value) => value - shift);
  const sum = logSumExp(shifted);
  return shifted.map((value) => value - sum);
}

// Under torch's names, and with its arguments. One that was left out is NaN.
const ELEMENTWISE = {
  abs: Math.abs,
  add: (a, b, alpha) => a + alpha * b,
  addcdiv: (a, b, c, value) => a + (value * b) / c,
  bitwise_and: (a, b) => a & b,
  bitwise_not: (a) => !a,
  bitwise_or: (a, b) => a | b,
  clamp: (a, low, high) => (a < low ? low : a > high ? high : a),
  clamp_max: Math.min,
  clamp_min: Math.max,
  div: (a, b) => a / b,
  eq: (a, b) => a === b,
  exp: Math.exp,
  floor: Math.floor,
  ge: (a, b) => a >= b,
  gt: (a, b) => a > b,
  le: (a, b) => a <= b,
  leaky_relu: (a, slope) => (a > 0 ? a : slope * a),
  lerp: (a, b, weight) => a + weight * (b - a),
  log: Math.log,
  log1p: Math.log1p,
  logical_and: (a, b) => a && b,
  logical_not: (a) => !a,
  logical_or: (a, b) => a || b,
  lt: (a, b) => a < b,
  masked_fill: (a, mask, value) => (mask ? value : a),
  maximum: Math.max,
  minimum: Math.min,
  mul: (a, b) => a * b,
  ne: (a, b) => a !== b,
  neg: (a) => -a,
  pow: Math.pow,
  reciprocal: (a) => 1 / a,
  relu: (a) => Math.max(a, 0),
  round: (a) => (Math.abs(a % 1) === 0.5 ? 2 * Math.round(a / 2) : Math.round(a)),
  rsqrt: (a) => 1 / Math.sqrt(a),
  rsub: (a, b, alpha) => b - alpha * a,
  sigmoid: (a) => 1 / (1 + Math.exp(-a)),
  silu: (a) => a / (1 + Math.exp(-a)),
  softplus: (a, beta, limit) => (beta * a > limit ? a : Math.log1p(Math.exp(beta * a)) / beta),
  sqrt: Math.sqrt,
  sub: (a, b, alpha) => a - alpha * b,
  tanh: Math.tanh,
  where: (condition, a, b) => (condition ? a : b),
};

// From a row to a number, or to a row of `count` numbers.
const ALONG = {
  all: (row) => row.every(Boolean),
  amax: highest,
  amin: lowest,
  any: (row) => row.some(Boolean),
  argmax: (row) => row.indexOf(highest(row)),
  argmin: (row) => row.indexOf(lowest(row)),
  cumsum(row) {
    let sum = 0;
    return row.map((value) => (sum += value));
  },
  largest: (row, count) => descending(row).slice(0, count).map((place) => row[place]),
  log_softmax: logSoftmax,
  logsumexp: logSumExp,
  mean: (row) => total(row) / row.length,
  places_of_largest: (row, count) => descending(row).slice(0, count),
  softmax: (row) => logSoftmax(row).map(Math.exp),
  sum: total,
};

// A tensor's elements, repeated to fill `shape`.
function broadcast(tensor, shape) {
  if (tensor.data.length === cellsOf(shape)) return tensor.data;
  let positions = [0];
  shape.forEach((size, dim) => {
    const ownSize = tensor.shape[dim + tensor.shape.length - shape.length] ?? 1;
    positions = positions.flatMap((start) => Array.from({ length: size }, (_, at) => start * ownSize + (at % ownSize)));
  });
  return positions.map((position) => tensor.data[position]);
}

function product(left, right, count, inner) {
  const columns = right.shape.length > 1 ? right.shape.at(-1) : 1;
  const cellsOfMatrix = count / cellsOf(right.shape.slice(0, -2));
  return Array.from({ length: count }, (_, cell) => {
    const row = Math.floor(cell / columns) * inner;
    const column = Math.floor(cell / cellsOfMatrix) * inner * columns + (cell % columns);
    let sum = 0;
    for (let at = 0; at < inner; at++) sum += left.data[row + at] * right.data[column + at * columns];
    return sum;
  });
}

function computed(name, operands, shape, size) {
  const [first, ...others] = operands;
  const count = cellsOf(shape);
  if (name === "copy") return first.data;
  if (name === "product") return product(first, others[0], count, size);
  if (name === "pick") {
    const joined = others.flatMap(({ data }) => Array.from(data));
    return Array.from(first.data, (position) => joined[position]);
  }
  if (name === "look_up") {
    const indices = broadcast(others[0], shape);
    return Array.from(broadcast(first, shape), (start, cell) => others[1].data[start + size * indices[cell]]);
  }
  if (name in ALONG) {
    const rows = size ? first.data.length / size : count;
    const rowAt = (row) => Array.from(first.data.subarray(row * size, (row + 1) * size));
    return Array.from({ length: rows }, (_, row) => ALONG[name](rowAt(row), count / rows)).flat();
  }
  const columns = operands.map((operand) => broadcast(operand, shape));
  return Array.from({ length: count }, (_, cell) => ELEMENTWISE[name](...columns.map((column) => column[cell])));
}

const STORED = {
  float64: (values) => Float64Array.from(values),
  float32: (values) => Float32Array.from(values),
  integer: (values) => Int32Array.from(values),
  bool: (values) => Uint8Array.from(values, Boolean),
};

// Every step's result. `constantOf` takes the number of a constant and how many elements it has.
function runSteps(steps, constantOf, inputs) {
  const results = [];
  let constants = 0;
  for (const [name, places, shape, kind, size] of steps) {
    let data;
    if (name === "constant") data = constantOf(constants++, cellsOf(shape));
    else if (name === "input") data = STORED[kind](inputs[results.length]);
    else data = STORED[kind](computed(name, places.map((place) => results[place]), shape, size));
    results.push({ data, shape });
  }
  return results.map(({ data }) => data);
}

// A function from a mask and values to what the model then says; or null, unless it gives the probabilities
// that the model gave. With a threshold, the answer need not be the likeliest class.
function replayOf(replay, index) {
  const { program, constants, checks } = replay.samples[index];
  const unpacked = (replay.unpacked ??= {});
  const constantOf = (number, count) => (unpacked[[constants[number], count]] ??= unpack(replay.constants[constants[number]], count));
  const predict = (...inputs) => {
    const [probabilities, values, [answer], [threshold = null]] = runSteps(replay.programs[program], constantOf, inputs).slice(-4);
    return { probabilities, values, answer, threshold };
  };
  const agrees = (check) => {
    const [mask, values, expected] = check.map((text) => unpack(text));
    return predict(mask, values).probabilities.every((share, place) => Math.abs(share - expected[place]) <= REPLAY_TOLERANCE);
  };
  return checks.every(agrees) ? predict : null;
}
