# The most accuracy for a time budget: --config fast max_minutes=30
# On a CPU, the width of the network and the views follow the budget and the images.
max_minutes: 5
optimizer: muon
dataset:
  s: 0.6
augment:
  views: 4
