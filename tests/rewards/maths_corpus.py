r"""Pairs of a gold answer and a reply's answer, in the notation of public maths data sets.

Each line is a gold answer, then answers that are right (after `==`) or wrong (after `!=`).
"""

import re

_LINES = r"""
(4,7) == (a,b)=(4,7) == (4, 7) == \left( 4, 7 \right) == x=4, y=7 != (a,b)=(7,4) != (4,8)
(p,q)=(11,2) == (11,2) == (p, q) = (11, 2) != (2,11)
(1,-2,3) == (x,y,z)=(1,-2,3) == \left(1,\,-2,\,3\right) != (1,2,3) != (x,y,z)=(3,-2,1)
(1,2),(3,4) == (3,4), (1,2) == (1,2) \text{ and } (3,4) == (x,y)=(1,2),(3,4) != (1,2)
\left(\frac{3}{2},-13\right) == (1.5, -13) == (3/2,-13) != (-13, 1.5)
(3,\frac{\pi}{4}) == (r,\theta)=(3,\frac{\pi}{4}) != (3,\frac{\pi}{2})
[2,5) == \left[2, 5\right) == x \in [2,5) != (2,5) != [2,5]
[2, 5] == [2,5] == x\in[2,5] != 2 != 5
(-\infty,3] == (-\infty, 3] == (-infinity, 3] != (-\infty,3) != 3
(-\infty,-1)\cup(4,\infty) == (4,\infty) \cup (-\infty,-1) == (-\infty,-1)\cup(4,+\infty) != (-1,4)
\{0\}\cup[1,2] == [1,2]\cup\{0\} != [0,2]
x \in [-3,8] == [-3,8] != [-3,8)
\{1,2,6\} == \{6,2,1\} == 1, 2, 6 == \left\{1,2,6\right\} != \{1,2\} != \{1,2,6,7\}
\emptyset == \emptyset != 0
\mathbb{R} == (-\infty,\infty) == \mathbb{R} != \mathbb{Z}
\mathbb{R}\setminus\{1\} == \mathbb{R} \setminus \{1\} != \mathbb{R}
x>3 == 3<x == x > 3 == (3,\infty) != x \ge 3 != 3
-1 \le k \le 4 == -1\leq k\leq 4 == [-1,4] == -1 \leqslant k \leqslant 4 != -1<k<4
a \geq \frac{1}{2} == a \ge 0.5 == [\frac12,\infty) != a \le \frac12
x \neq 2 == x \ne 2 != x \ne 3
x<-2 \text{ or } x>5 == x>5 \text{ or } x<-2 != x<-2
\begin{pmatrix}2&-1\\0&5\end{pmatrix} == \begin{bmatrix} 2 & -1 \\ 0 & 5 \end{bmatrix}
\begin{pmatrix}2&-1\\0&5\end{pmatrix} != \begin{pmatrix} 2 & 0 \\ -1 & 5 \end{pmatrix} != 5
\begin{pmatrix}2&3\\4&5\end{pmatrix} == \left(\begin{array}{cc} 2 & 3 \\ 4 & 5 \end{array}\right)
\begin{pmatrix}1/2\\-3\end{pmatrix} == \begin{pmatrix} 0.5 \\ -3 \end{pmatrix}
\begin{pmatrix}2\\4\end{pmatrix} == 2\begin{pmatrix}1\\2\end{pmatrix}
\begin{pmatrix}a\\b\end{pmatrix} == v = \begin{pmatrix} a \\ b \end{pmatrix}
\langle 1,2,3\rangle == \langle 1, 2, 3 \rangle != \langle 1,2,4\rangle
\text{5:15 p.m.} == \text{5:15 p.m.} == 5:15 \text{ PM} == 5:15 pm != \text{5:15 a.m.} != \frac13
7\!:\!45 \text{ a.m.} == 7:45 \text{ a.m.} == 7:45 != 7:45 \text{ p.m.}
11:00 == 11:00 == 11:00 \text{ AM} == 11 \text{ AM} != 10:00
2:05 == 02:05 == 2:05 \text{ minutes} != 4:10
3:4 == 3 : 4 == \frac{3}{4} == 6:8 != 4:3
7:20 == \frac{7}{20} == AB:CD=7:20 != 20:7
1:2:3 == 1 : 2 : 3 != 3:2:1
\text{east} == \text{East} == east != \text{west} != seat
\text{no solution} == \text{No solution} == no solution != \text{one solution}
\text{The three lines meet in one point} == \text{The three lines meet in one point}
odd == \text{odd} == \textbf{odd} != even
Yes == \text{Yes} == yes == \text{Yes.} == Yes! != No
1 hour 20 minutes == 1 \text{ hour } 20 \text{ minutes} != 1 \text{ hour } 30 \text{ minutes}
\text{all } n \geq 3 == \text{all } n \geq 3 != \text{all } n \geq 4
\triangle ABC == \triangle ABC != \triangle ABD
BCA == \text{BCA} != ABC
C == \text{C} == (C) == \textbf{(C)} == \mathrm{C} != D
\text{(B)} == B == \text{(B)} != \text{(E)}
E == \text{E} == \text{(E)} != A
A, D == D, A != A
60 kg of flour == 60 == 60 cm^2 != 6 != \text{60 eggs or more}
1 hour 20 minutes == 1 hour 20 minutes
The answer is 8. == 8 != 9
-2.5 == −2.5 == −\frac52 == \displaystyle -2.5 == −2.5 degrees != 2.5
\frac{11\pi}{10} == 1.1\pi != 1.2\pi
15\text{ cm}^2 == 15 == 15 \mathrm{~cm}^{2} == 15\,\text{cm}^2 != 225
12 == 12 \text{ m} == 12 cm == 12\mbox{ inches} == 12 \text{ square units} == 12 km/h
12 == 12 \text{ cm^2} == 12 ants == 12.0 == 012 != 12abc
\frac{3}{4} == 3/4 cups == \frac34\text{ mile} == .75 == 75\% == \tfrac{3}{4} != 0.7
3/4 cups == \frac{3}{4} == 0.75 != 4
9.8 \mathrm{~m}/\mathrm{s}^2 == 9.8 \mathrm{~m}/\mathrm{s}^2 != 9.9 \mathrm{~m}/\mathrm{s}^2
\$32.50 == 32.5 == \$32.50 == €32.50 == 32.50 \text{ dollars} != 32
135^\circ == 135 == 135^{\circ} == 135° == 135 \text{ degrees} == \angle ABC = 135^\circ != 45^\circ
30^\circ, 150^\circ == 150^\circ, 30^\circ != 30^\circ
40\% == 40 == 0.4 == 40 \text{ percent} == 40 percent == \frac{2}{5} != 4\%
33\frac{1}{3}\% == 33\frac{1}{3}\% != 33\%
2\frac{1}{4} == \frac{9}{4} == 2.25 == 2 \frac14 == 2 1/4 != \frac{1}{2}
-1\frac{2}{3} == -\frac{5}{3} != -\frac{1}{3}
6 \text{ and } 8 == 6,8 != 6.8
2,5 == 2,5 == 2.5 == 5, 2 != 25 != 2,6
3.75 == 3,75 == 3{,}75 == \frac{15}{4} != 375
0,8 == 0.8 == \frac{4}{5} != 8
1{,}5 == 1.5 != 5{,}1
48,\!600 == 48600 == 48{,}600 == 48,\! 600 == 48\,600 == 48 600 == 48 {, }600 != 48.6
2500000 == 2.5 \times 10^6 == 2.5e6 == 2.5\cdot10^{6} == 2.5 million people == 2.5 × 10^6 != 2.5
0.30000000000000004 == 0.3 != 0.31
72 == 2^3 3^2 == 6**2 * 2 == 8 × 9 == \text{Area} = 72 \text{ cm}^2 == \max = 72 == 72; != 70 2
\frac{1}{2} abc == \frac{abc}{2} != \frac12
0.6666666666666666 == 0.666667 == \frac{2}{3} != 0.67
1.001e-7 == 0.0000001001 != 1.002e-7
1.3\times10^{-5} == 13\times10^{-6} != 1.3\times10^{-6}
4.5e33 == 4.5 \times 10^{33} != 4.5 \times 10^{32}
1.6 \times 10^{-19} == 1.6e-19 != 3.2 \times 10^{-19} != 0
e^{-2 \times 10^{-6} t} == \exp(-2 \times 10^{-6} t) != e^{-2t}
0.\overline{3} == 0.\overline{3} != 0.3
3-4i == -4i+3 == 3 - 4i == z = 3-4i != 3+4i
\frac{1+i}{2} == \frac12+\frac12 i != \frac{1-i}{2}
2\pm\sqrt{3} == 2+\sqrt3, 2-\sqrt3 == 2 ± \sqrt{3} != 2+\sqrt{3}
\frac{-3\pm\sqrt{5}}{2} == \frac{-3 \pm \sqrt{5}}{2} != \frac{3\pm\sqrt{5}}{2}
y=2x+3 == y = 3 + 2x == 2x+3 == 2x - y + 3 = 0 != y=2x-3
3x-4y+5=0 == 3x-4y=-5 == 6x-8y+10=0 != 3x+4y+5=0 != 0
\frac{x^2}{9}+\frac{y^2}{5}=1 == 5x^2+9y^2=45 != \frac{x^2}{5}+\frac{y^2}{9}=1 != 1
f(x)=x^2+c == f(x) = c + x^2 == x^2+c != f(x)=x+c
a_n=2^n-1 == 2^n-1 == a_{n}=2^{n}-1 != 2^n
37 == m+n=37 == AB=37 == S_{ABC}=37 == f(2)=37 == 30+7=37 == \frac{x}{y}=37 != 2x=37 != m+n=38
37 == m+n=30+7=37 == x \approx 37 == 37 \approx 40 != x>37 != 37, 38
x=1 \text{ or } x=-4 == x=-4, x=1 == 1, -4 == x = 1 \quad \text{or} \quad x = -4 != x=1
k=6 == 6 == k = 6 != k=7
$2$ or $-\frac{1}{2}$ == -0.5, 2 != 2
$ \frac{7}{9} $ == 7/9 == \frac 7 9 == \dfrac{14}{18} == 0.777778 != 0.78
\frac{\sqrt{3}}{3} == \frac{1}{\sqrt3} == \sqrt{3}/3 == sqrt(3)/3 == √3/3 == \tan\frac{\pi}{6}
\frac{\sqrt{3}}{3} != \sqrt3
\sqrt[3]{16} == 2\sqrt[3]{2} == 2^{4/3} != 4
6\pi == 6 \pi == \pi\cdot6 == 6π != 6 != 18.85
\ln 8 == 3\ln 2 != \ln 6
\log_3 81 == 4 == \log_2 16 != 3
0 == \sin\pi == \cos\frac{\pi}{2} == \ln 1 == -0 != 10^{-30}
1 == \sin^2 x+\cos^2 x != abc + 1
abc == cab == a b c != ab
2xyz == 2zyx != 2
\frac{1}{2}mgh == \frac{mgh}{2} != \frac12
(x-2)(x+5) == x^2+3x-10 != x^2-3x-10
\frac{n(n+1)}{2} == \binom{n+1}{2} == \frac{n^2+n}{2} == \sum_{k=1}^{n} k != \frac{n(n-1)}{2}
\lfloor n/2 \rfloor == \left\lfloor \frac{n}{2} \right\rfloor != \lceil n/2 \rceil
|a-b| == \left|b-a\right| != a-b
55 == \sum_{k=1}^{10} k == \binom{11}{2} == {11 \choose 2} != \binom{10}{2}
2^{2023} == 2^{2023} == 2\cdot4^{1011} == 2^{2024}-2^{2023} != 2^{2022} != 2^{2023}+1
2023! == 2023! == 2023\cdot2022! == \frac{2024!}{2024} != 2022! != 2023
\binom{4046}{2023} == \frac{4046!}{2023!\,2023!} != \binom{4046}{2022}
2^{2^{100}}-1 == 2^{2^{100}} - 1 == N = 2^{2^{100}}-1 != 2^{2^{100}} != 3
1011_2 == 1011_{2} == 1011 != 1011_3
1-\frac{1}{\mathrm{e}} == 1-\frac{1}{\mathrm{e}} != 1+\frac{1}{\mathrm{e}}
-\infty == -\infty != \infty
["2,5"] == 2,5 == 5, 2 != 2
["3", "3.0"] == 3 == \frac{6}{2} != 4
["\\frac{1}{8}", 0.125] == 1/8 != 8
["$(0, 1]$"] == (0,1] != [0,1]
["no solution", "none"] == \text{none} != 0
"""  # noqa: RUF001


def pairs():
    """Each gold answer, a reply's answer, and whether that is right."""
    for line in _LINES.strip().splitlines():
        gold, *rest = re.split(r" (==|!=) ", line)
        for relation, answer in zip(rest[::2], rest[1::2], strict=True):
            yield gold, answer, relation == "=="
