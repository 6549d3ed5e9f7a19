
def compute_score(data_source, solution_str, ground_truth, extra_info):
    """The share of even words. Even a random model's responses differ in that."""
    numbers = [int(word[1:]) for word in solution_str.split()]
    return sum(number % 2 == 0 for number in numbers) / max(len(numbers), 1)
