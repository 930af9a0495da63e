description: No bottleneck. The concepts come from a probe and cannot change the label.
model:
  name: blackbox
