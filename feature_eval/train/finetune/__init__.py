"""The parts of `finetune`, which trains on labels with the Step and the Run of pretraining."""
