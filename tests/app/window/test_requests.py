import threading

from tensorweld.app.window.state.requests import Requests


def test_a_newer_request_supersedes_running_and_waiting_ones():
    posted, ran, answers = [], [], []
    requests, started, gate = Requests(posted.append), threading.Event(), threading.Event()

    def submit(number):
        def work(request):
            started.set()
            gate.wait(30)
            ran.append(number)
            request.reply(answers.append, number)

        requests.submit("topic", work, answers.append)

    submit(1)
    assert started.wait(30)
    submit(2)
    submit(3)
    gate.set()
    assert requests.wait(30)
    for deliver in posted:
        deliver()
    assert (ran, answers) == ([1, 3], [3])
