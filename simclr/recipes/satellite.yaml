# Views for overhead tiles of any number of bands. They have no up or down, and their colours
# carry meaning. It sets nothing else, so it stacks: --config fast --config satellite
dataset:
  s: 0.4
augment:
  vertical_flip_probability: 0.5
  quarter_turns: true
  saturation: 0.4
  hue: 0.1
  grey_probability: 0.05
  blur_probability: 0
