# Views for tissue patches. They have no up or down, and their stain varies from slide to slide.
# It sets nothing else, so it stacks: --config fast --config pathology
dataset:
  s: 0.5
augment:
  vertical_flip_probability: 0.5
  quarter_turns: true
  crop_scale: [0.4, 1] # the size of a cell carries meaning
  crop_ratio: [0.9, 1.1111] # and so does its shape
  grey_probability: 0.2
