# SimCLR that also learns from a few labels, and from pseudo-labels for the other images:
#     --config semi --data labelled dataset.unlabeled=my_images
# It stacks with a teacher: --config semi --config teacher
max_minutes: 5
loss:
  label_weight: 2
