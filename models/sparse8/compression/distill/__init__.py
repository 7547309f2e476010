"""Knowledge distillation: training the pruned model to imitate the float one."""
