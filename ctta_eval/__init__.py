"""What the eval scripts share. Values and imports flow one way:

flags (cli) -> eval script -> Task, [Stream], [Run] -> runner -> result files -> report, figures
"""
