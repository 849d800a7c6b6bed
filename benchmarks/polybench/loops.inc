// The computations of PolyBench 4.2 as plain loops, written from their mathematics.
// Each is the body of a function whose arguments, sizes and type `real` are given to the compiler.

#define F(i, a, b) for (int i = a; i < b; i++)
#define DOWN(i, a, b) for (int i = a; i >= b; i--)
#define TMP static real
#define COPY(to, from) memcpy(to, from, n * sizeof to[0])
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#ifdef RUN_2mm
TMP T[n][m];
F(i,0,n) F(j,0,m) { T[i][j] = 0; F(k,0,p) T[i][j] += AL*A[i][k]*B[k][j]; }
F(i,0,n) F(j,0,q) { E[i][j] = BE*D[i][j]; F(k,0,m) E[i][j] += T[i][k]*C[k][j]; }
#endif

#ifdef RUN_3mm
TMP S[n][m], T[m][q];
F(i,0,n) F(j,0,m) { S[i][j] = 0; F(k,0,p) S[i][j] += A[i][k]*B[k][j]; }
F(i,0,m) F(j,0,q) { T[i][j] = 0; F(k,0,r) T[i][j] += C[i][k]*D[k][j]; }
F(i,0,n) F(j,0,q) { G[i][j] = 0; F(k,0,m) G[i][j] += S[i][k]*T[k][j]; }
#endif

#ifdef RUN_adi
TMP p[n], q[n][n], v[n][n]; COPY(u,A); p[0] = 0; F(j,1,n) p[j] = .25/(1.5 - .25*p[j-1]);
F(t,0,T) { F(i,0,n) v[0][i] = v[n-1][i] = v[i][0] = v[i][n-1] = 1;
  F(i,1,n-1) { q[i][0] = 1;
    F(j,1,n-1) q[i][j] = (.25*(u[j][i-1] + u[j][i+1]) + .5*u[j][i] + .25*q[i][j-1])/(1.5 -
      .25*p[j-1]);
    DOWN(j,n-2,1) v[j][i] = p[j]*v[j+1][i] + q[i][j]; }
  F(i,0,n) u[0][i] = u[n-1][i] = u[i][0] = u[i][n-1] = 1;
  F(i,1,n-1) { q[i][0] = 1;
    F(j,1,n-1) q[i][j] = (.25*(v[i-1][j] + v[i+1][j]) + .5*v[i][j] + .25*q[i][j-1])/(1.5 -
      .25*p[j-1]);
    DOWN(j,n-2,1) u[i][j] = p[j]*u[i][j+1] + q[i][j]; } }
#endif

#ifdef RUN_atax
F(j,0,m) y[j] = 0; F(i,0,n) { real t = 0; F(j,0,m) t += A[i][j]*x[j]; F(j,0,m) y[j] += A[i][j]*t;
  }
#endif

#ifdef RUN_bicg
F(j,0,m) s[j] = 0; F(i,0,n) { q[i] = 0; F(j,0,m) { s[j] += r[i]*A[i][j]; q[i] += A[i][j]*p[j]; } }
#endif

#ifdef RUN_cholesky
F(i,0,n) { F(j,0,i) { L[i][j] = A[i][j]; F(k,0,j) L[i][j] -= L[i][k]*L[j][k]; L[i][j] /= L[j][j];
  }
  L[i][i] = A[i][i]; F(k,0,i) L[i][i] -= L[i][k]*L[i][k]; L[i][i] = sqrt(L[i][i]); F(j,i+1,n)
    L[i][j] = 0; }
#endif

#ifdef RUN_correlation
TMP mean[m], Y[n][m];
F(j,0,m) { mean[j] = 0; F(i,0,n) mean[j] += X[i][j]; mean[j] /= n; }
F(i,0,n) F(j,0,m) Y[i][j] = X[i][j] - mean[j];
TMP sd[m];
F(j,0,m) { sd[j] = 0; F(i,0,n) sd[j] += Y[i][j]*Y[i][j]; sd[j] = sqrt(sd[j]/n); if (sd[j] <= .1)
  sd[j] = 1; }
F(i,0,n) F(j,0,m) Y[i][j] /= sqrt(n)*sd[j];
F(i,0,m) { C[i][i] = 1; F(j,i+1,m) { C[i][j] = 0; F(k,0,n) C[i][j] += Y[k][i]*Y[k][j]; C[j][i] =
  C[i][j]; } }
#endif

#ifdef RUN_covariance
TMP mean[m], Y[n][m];
F(j,0,m) { mean[j] = 0; F(i,0,n) mean[j] += X[i][j]; mean[j] /= n; }
F(i,0,n) F(j,0,m) Y[i][j] = X[i][j] - mean[j];
F(i,0,m) F(j,i,m) { C[i][j] = 0; F(k,0,n) C[i][j] += Y[k][i]*Y[k][j]; C[i][j] /= n-1; C[j][i] =
  C[i][j]; }
#endif

#ifdef RUN_deriche
TMP P[n][m], Q[n][m];
#define AHEAD(loop,x,y) { real x1 = 0, p = 0, q = 0; loop { y = A1*x + A2*x1 + B1*p + B2*q; x1 \
    = x; q = p; p = y; } }
#define BACK(loop,x,y) { real x1 = 0, x2 = 0, p = 0, q = 0; loop { y = A3*x1 + A4*x2 + B1*p + \
    B2*q; x2 = x1; x1 = x; q = p; p = y; } }
F(i,0,n) AHEAD(F(j,0,m), X[i][j], P[i][j]) F(i,0,n) BACK(DOWN(j,m-1,0), X[i][j], Q[i][j])
F(i,0,n) F(j,0,m) Y[i][j] = P[i][j] + Q[i][j];
F(j,0,m) AHEAD(F(i,0,n), Y[i][j], P[i][j]) F(j,0,m) BACK(DOWN(i,n-1,0), Y[i][j], Q[i][j])
F(i,0,n) F(j,0,m) Y[i][j] = P[i][j] + Q[i][j];
#endif

#ifdef RUN_doitgen
F(r,0,n) F(q,0,m) F(j,0,p) { B[r][q][j] = 0; F(k,0,p) B[r][q][j] += A[r][q][k]*C[k][j]; }
#endif

#ifdef RUN_durbin
TMP z[n]; real a = y[0] = -r[0], b = 1;
F(k,1,n) { real s = 0; b *= 1 - a*a; F(i,0,k) s += r[k-i-1]*y[i]; a = -(r[k] + s)/b;
  F(i,0,k) z[i] = y[i] + a*y[k-i-1]; F(i,0,k) y[i] = z[i]; y[k] = a; }
#endif

#ifdef RUN_fdtd_2d
COPY(x,X); COPY(y,Y); COPY(h,H);
F(t,0,T) { F(j,0,m) y[0][j] = f[t];
  F(i,1,n) F(j,0,m) y[i][j] -= .5*(h[i][j] - h[i-1][j]);
  F(i,0,n) F(j,1,m) x[i][j] -= .5*(h[i][j] - h[i][j-1]);
  F(i,0,n-1) F(j,0,m-1) h[i][j] -= .7*(x[i][j+1] - x[i][j] + y[i+1][j] - y[i][j]); }
#endif

#ifdef RUN_floyd_warshall
COPY(D,P); F(k,0,n) F(i,0,n) F(j,0,n) D[i][j] = MIN(D[i][j], D[i][k] + D[k][j]);
#endif

#ifdef RUN_gemm
F(i,0,n) { F(j,0,m) D[i][j] = BE*C[i][j]; F(k,0,p) F(j,0,m) D[i][j] += AL*A[i][k]*B[k][j]; }
#endif

#ifdef RUN_gemver
F(i,0,n) F(j,0,n) B[i][j] = A[i][j] + a[i]*b[j] + c[i]*d[j];
F(i,0,n) { x[i] = z[i]; F(j,0,n) x[i] += BE*B[j][i]*y[j]; }
F(i,0,n) { w[i] = 0; F(j,0,n) w[i] += AL*B[i][j]*x[j]; }
#endif

#ifdef RUN_gesummv
F(i,0,n) { real s = 0, t = 0; F(j,0,n) { s += A[i][j]*x[j]; t += B[i][j]*x[j]; } y[i] = AL*s +
  BE*t; }
#endif

#ifdef RUN_gramschmidt
TMP W[n][m]; COPY(W,A);
F(k,0,m) { real s = 0; F(i,0,n) s += W[i][k]*W[i][k]; F(j,0,k) T[k][j] = 0; T[k][k] = sqrt(s);
  F(i,0,n) Q[i][k] = W[i][k]/T[k][k];
  F(j,k+1,m) { T[k][j] = 0; F(i,0,n) T[k][j] += Q[i][k]*W[i][j]; F(i,0,n) W[i][j] -=
    Q[i][k]*T[k][j]; } }
#endif

#ifdef RUN_heat_3d
TMP V[n][n][n]; COPY(B,A); COPY(V,A);
#define STEP(v,u) F(i,1,n-1) F(j,1,n-1) F(k,1,n-1) v[i][j][k] = .125*(u[i+1][j][k] - \
    2*u[i][j][k] + u[i-1][j][k]) + .125*(u[i][j+1][k] - 2*u[i][j][k] + u[i][j-1][k]) + \
    .125*(u[i][j][k+1] - 2*u[i][j][k] + u[i][j][k-1]) + u[i][j][k]
F(t,0,T/2) { STEP(V,B); STEP(B,V); }
#endif

#ifdef RUN_jacobi_1d
TMP V[n]; COPY(B,A); COPY(V,A);
#define STEP(v,u) F(i,1,n-1) v[i] = .33333*(u[i-1] + u[i] + u[i+1])
F(t,0,T/2) { STEP(V,B); STEP(B,V); }
#endif

#ifdef RUN_jacobi_2d
TMP V[n][n]; COPY(B,A); COPY(V,A);
#define STEP(v,u) F(i,1,n-1) F(j,1,n-1) v[i][j] = .2*(u[i][j] + u[i][j-1] + u[i][j+1] + \
    u[i+1][j] + u[i-1][j])
F(t,0,T/2) { STEP(V,B); STEP(B,V); }
#endif

#ifdef RUN_lu
F(i,0,n) { F(j,0,i) { U[i][j] = A[i][j]; F(k,0,j) U[i][j] -= U[i][k]*U[k][j]; U[i][j] /= U[j][j];
  }
  F(j,i,n) { U[i][j] = A[i][j]; F(k,0,i) U[i][j] -= U[i][k]*U[k][j]; } }
#endif

#ifdef RUN_ludcmp
TMP U[n][n], y[n];
F(i,0,n) { F(j,0,i) { U[i][j] = A[i][j]; F(k,0,j) U[i][j] -= U[i][k]*U[k][j]; U[i][j] /= U[j][j];
  }
  F(j,i,n) { U[i][j] = A[i][j]; F(k,0,i) U[i][j] -= U[i][k]*U[k][j]; } }
F(i,0,n) { y[i] = b[i]; F(j,0,i) y[i] -= U[i][j]*y[j]; }
DOWN(i,n-1,0) { x[i] = y[i]; F(j,i+1,n) x[i] -= U[i][j]*x[j]; x[i] /= U[i][i]; }
#endif

#ifdef RUN_mvt
F(i,0,n) { x[i] = a[i]; F(j,0,n) x[i] += A[i][j]*p[j]; }
F(i,0,n) { y[i] = b[i]; F(j,0,n) y[i] += A[j][i]*r[j]; }
#endif

#ifdef RUN_nussinov
DOWN(i,n-1,0) { F(j,0,i+1) T[i][j] = 0; F(j,i+1,n) {
    T[i][j] = MAX(MAX(T[i][j-1], T[i+1][j]), T[i+1][j-1] + (i < j-1 && b[i] + b[j] == 3));
    F(k,i+1,j) T[i][j] = MAX(T[i][j], T[i][k] + T[k+1][j]); } }
#endif

#ifdef RUN_seidel_2d
COPY(B,A); F(t,0,T) F(i,1,n-1) F(j,1,n-1) B[i][j] = (B[i-1][j-1] + B[i-1][j] + B[i-1][j+1]
+ B[i][j-1] + B[i][j] + B[i][j+1] + B[i+1][j-1] + B[i+1][j] + B[i+1][j+1])/9;
#endif

#ifdef RUN_symm
F(i,0,n) F(j,0,m) { real s = 0;
  F(k,0,i) { D[k][j] += AL*A[i][k]*B[i][j]; s += A[i][k]*B[k][j]; }
  D[i][j] = BE*C[i][j] + AL*(A[i][i]*B[i][j] + s); }
#endif

#ifdef RUN_syr2k
F(i,0,n) { F(j,0,n) D[i][j] = j <= i ? BE*C[i][j] : C[i][j];
  F(k,0,m) F(j,0,i+1) D[i][j] += AL*A[j][k]*B[i][k] + AL*B[j][k]*A[i][k]; }
#endif

#ifdef RUN_syrk
F(i,0,n) { F(j,0,n) D[i][j] = j <= i ? BE*C[i][j] : C[i][j]; F(k,0,m) F(j,0,i+1) D[i][j] +=
  AL*A[i][k]*A[j][k]; }
#endif

#ifdef RUN_trisolv
F(i,0,n) { x[i] = b[i]; F(j,0,i) x[i] -= L[i][j]*x[j]; x[i] /= L[i][i]; }
#endif

#ifdef RUN_trmm
F(i,0,n) F(j,0,m) { D[i][j] = B[i][j]; F(k,i+1,n) D[i][j] += A[k][i]*B[k][j]; D[i][j] *= AL; }
#endif
