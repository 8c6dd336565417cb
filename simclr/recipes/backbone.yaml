# A stock backbone for a detector or a segmenter: --config backbone max_minutes=30
# It is a ResNet-18 from ImageNet weights, which also learns from DINOv2's patch features. Add
# model.base_model= for another torchvision ResNet or a timm model, and fine_tune_from=null to start
# from random weights, without a teacher.
fine_tune_from: auto
teacher: auto
max_minutes: 10
loss:
  dense_weight: 1
