# Views for tissue patches. They have no up or down, and their stain varies from slide to slide.
# It sets nothing else, so it stacks: --config fast --config pathology
dataset:
  s: 0.3
augment:
  vertical_flip_probability: 0.5
  quarter_turns: true
  grey_probability: 0.05
